//! A single-threaded executor on io_uring.
