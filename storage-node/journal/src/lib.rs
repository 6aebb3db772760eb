//! The quorum journal, with its epochs, fences and leases.
