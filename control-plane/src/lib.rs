//! The control plane: its gRPC service, store and placement.
