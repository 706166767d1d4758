// Tsitouras' method with Diffrax's control of the step, written by hand for predators and prey.
// Each thread solves one ODE in registers.

__device__ float2 field(float2 y) { return {y.x * (1.5f - y.y), y.y * (y.x - 3.0f)}; }
__device__ float2 operator+(float2 a, float2 b) { return {a.x + b.x, a.y + b.y}; }
__device__ float2 operator*(float a, float2 b) { return {a * b.x, a * b.y}; }

extern "C" __global__ void solve(const float2* __restrict__ starts, float2* ends) {
  constexpr float kEnd = 10.0f, kTolerance = 1e-5f;
  const int member = blockIdx.x * blockDim.x + threadIdx.x;
  float2 y = starts[member], k1 = field(y);
  float t = 0.0f, dt = 0.1f;
  for (int step = 0; step < 4096 && t < kEnd; ++step) {
    dt = fminf(dt, kEnd - t);
    const float2 k2 = field(y + dt * (0.161f * k1));
    const float2 k3 = field(y + dt * (-0.008480655492f * k1 + 0.3354806555f * k2));
    const float2 k4 = field(y + dt * (2.897153057f * k1 + -6.359448490f * k2 + 4.362295433f * k3));
    const float2 k5 = field(y + dt * (5.325864828f * k1 + -11.74888356f * k2 + 7.495539343f * k3 +
                                      -0.09249506636f * k4));
    const float2 k6 = field(y + dt * (5.861455443f * k1 + -12.92096932f * k2 + 8.159367899f * k3 +
                                      -0.07158497328f * k4 + -0.02826905039f * k5));
    const float2 next = y + dt * (0.09646076682f * k1 + 0.01f * k2 + 0.4798896504f * k3 +
                                  1.379008574f * k4 + -3.290069515f * k5 + 2.324710524f * k6);
    const float2 k7 = field(next);
    const float2 error =
        dt * (0.001780011052f * k1 + 0.0008164344597f * k2 + -0.00788087801f * k3 +
              0.1447110072f * k4 + -0.5823571655f * k5 + 0.4580821059f * k6 + -0.01515151515f * k7);
    const float ex = error.x / (kTolerance + kTolerance * fmaxf(fabsf(y.x), fabsf(next.x)));
    const float ey = error.y / (kTolerance + kTolerance * fmaxf(fabsf(y.y), fabsf(next.y)));
    const float norm = sqrtf(0.5f * (ex * ex + ey * ey));
    const bool is_kept = norm < 1.0f;
    if (is_kept) t += dt, y = next, k1 = k7;
    dt *= fminf(fmaxf(0.9f * powf(norm, -0.2f), is_kept ? 1.0f : 0.2f), is_kept ? 10.0f : 0.9f);
  }
  ends[member] = y;
}
