//! Checks on arguments, so that a mistake is reported before anything is dialled.

use varve_proto::names::{NameError, check_name, check_nqn};
use varve_types::StripSize;

use crate::size;

pub(crate) fn name(kind: &'static str) -> impl Fn(&str) -> Result<String, NameError> + Clone {
    move |text| check_name(kind, text).map(|()| text.to_owned())
}

/// An NQN is usually pasted from a file, so the space around it is not part of it.
pub(crate) fn nqn(text: &str) -> Result<String, NameError> {
    check_nqn(text.trim()).map(|()| text.trim().to_owned())
}

pub(crate) fn strip_size(text: &str) -> Result<StripSize, String> {
    StripSize::new(size::parse(text)?).map_err(|error| error.to_string())
}
