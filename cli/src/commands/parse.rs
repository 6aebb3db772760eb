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

pub(crate) fn subsystem(text: &str) -> Result<String, String> {
    match nqn(text).map_err(|error| error.to_string())? {
        nqn if nqn == varve_nvme::DISCOVERY_NQN => Err("that is the name of the discovery service".into()),
        nqn => Ok(nqn),
    }
}

pub(crate) fn strip_size(text: &str) -> Result<StripSize, String> {
    StripSize::new(size::parse(text)?).map_err(|error| error.to_string())
}

/// A length of time in whole seconds: `90`, `90s`, `10m`, `1h30m` or `7d`.
pub(crate) fn seconds(text: &str) -> Result<u32, String> {
    let seconds = match text.trim().parse() {
        Ok(seconds) => seconds,
        Err(_) => match varve_proto::time::parse(text) {
            Some(time) if time.subsec_nanos() == 0 => time.as_secs(),
            _ => return Err("write whole seconds, minutes, hours or days, such as 90s, 10m, 1h30m or 7d".into()),
        },
    };
    seconds.try_into().map_err(|_| "that is more than a century".into())
}

/// How long a command waits.
pub(crate) fn timeout(most_seconds: u32) -> impl Fn(&str) -> Result<u32, String> + Clone {
    move |text| match seconds(text)? {
        seconds if (1..=most_seconds).contains(&seconds) => Ok(seconds),
        _ => Err(format!("write a time from 1s to {}m", most_seconds / 60)),
    }
}
