// What the kernels of `outcore_ops::Shortlist` share. A candidate is a pair of its id and its logit's bits.

const uint BUCKETS = 512, CANDIDATES = 64;

// A float's bits as an integer of the same order.
uint order_of(uint bits) { return bits ^ (bits >= 0x80000000u ? 0xffffffffu : 0x80000000u); }
