//! The refusal of a caller that calls too often.
//!
//! It is UNAVAILABLE, on which every gRPC client tries again. Its mark tells ours that the leader is well, so that they wait
//! and keep their connection.

use std::time::Duration;

use tonic::Status;

const MARK: &str = "varve-throttled";
/// The least rate lets ten calls through in this time.
pub(crate) const PAUSE: Duration = Duration::from_millis(100);

pub fn refusal(message: String) -> Status {
    let mut status = Status::unavailable(message);
    status.metadata_mut().insert(MARK, 1.into());
    status
}

pub(crate) fn is_refusal(status: &Status) -> bool {
    status.metadata().contains_key(MARK)
}
