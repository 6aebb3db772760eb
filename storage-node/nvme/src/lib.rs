//! NVMe over TCP: the target, and a host for benchmarks and tests.
