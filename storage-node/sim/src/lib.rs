//! Seeded disks, networks and clocks for tests.
