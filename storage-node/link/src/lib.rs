//! Authenticated request and reply connections between nodes.
