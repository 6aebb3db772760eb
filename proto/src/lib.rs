//! The gRPC API of the control plane: its messages, its limits and how to dial it.
//!
//! Messages become domain types here. Every conversion from a message is fallible, and none panics.

pub mod admin;
mod convert;
pub mod dial;
pub mod handle;
pub mod incoming;
pub mod leader;
pub mod levels;
pub mod limits;
pub mod mirror;
pub mod names;
pub mod pools;
pub mod stop;
pub mod throttle;
pub mod time;
pub mod turns;

pub use convert::{
    ConvertError, NodeHello, advertised_address, chap_secret, device_ids_from_wire, id_from_wire, link_key,
};

/// Generated from `varve/v1/*.proto`.
pub mod v1 {
    tonic::include_proto!("varve.v1");

    impl std::fmt::Debug for Secret {
        fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
            f.write_str("Secret(..)")
        }
    }
}
