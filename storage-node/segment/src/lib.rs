//! Erasure-coded, append-only segments.
