//! What names and NQNs may look like.

use varve_types::VolumeId;

use crate::limits::{MAX_NAME_BYTES, MAX_NQN_BYTES, MAX_TEXT_BYTES};

const SHARED_PREFIX: &str = "nqn.2026-01.io.varve:shared:";

#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
pub enum NameError {
    #[error(
        "{text:?} is not a valid {kind} name: use 1 to {MAX_NAME_BYTES} letters, digits, '.', '_' or '-', \
         starting with a letter or digit"
    )]
    Name { kind: &'static str, text: String },
    #[error(
        "{0:?} is not an NQN: it starts with \"nqn.\" and has at most {MAX_NQN_BYTES} bytes, with no space or comma \
         (see /etc/nvme/hostnqn on the host)"
    )]
    Nqn(String),
    #[error("{text:?} is not a valid {kind} name: it would be taken for an id")]
    LikeId { kind: &'static str, text: String },
}

/// `kind` says what is being named, for the error.
pub fn check_name(kind: &'static str, text: &str) -> Result<(), NameError> {
    let valid = text.len() <= MAX_NAME_BYTES
        && text.starts_with(|c: char| c.is_ascii_alphanumeric())
        && text.chars().all(|c| c.is_ascii_alphanumeric() || matches!(c, '.' | '_' | '-'));
    if valid { Ok(()) } else { Err(NameError::Name { kind, text: excerpt(text) }) }
}

/// For a new thing of a kind that is addressed by id too.
pub fn check_distinct_name(kind: &'static str, text: &str) -> Result<(), NameError> {
    check_name(kind, text)?;
    if text.parse::<VolumeId>().is_ok() { Err(NameError::LikeId { kind, text: text.into() }) } else { Ok(()) }
}

pub fn volume_nqn(volume: VolumeId) -> String {
    format!("nqn.2026-01.io.varve:{volume}")
}

/// It differs from the original's, or a host would take the two for paths to one volume.
pub fn replica_nqn(original: VolumeId, replica: VolumeId) -> String {
    format!("{}:{replica}", volume_nqn(original))
}

/// Whether it is that of the volume or of a replica of it.
pub fn is_nqn_of(nqn: &str, volume: VolumeId) -> bool {
    nqn.starts_with(&volume_nqn(volume))
}

pub fn shared_nqn(subsystem: varve_types::SubsystemId) -> String {
    format!("{SHARED_PREFIX}{subsystem}")
}

pub fn is_shared_nqn(nqn: &str) -> bool {
    nqn.starts_with(SHARED_PREFIX)
}

/// Linux joins its connect options with commas, so no host could present an NQN that has one.
pub fn check_nqn(text: &str) -> Result<(), NameError> {
    let valid = text.len() <= MAX_NQN_BYTES
        && text.strip_prefix("nqn.").is_some_and(|rest| !rest.is_empty())
        && !text.contains(|c: char| c.is_whitespace() || c.is_control() || c == ',');
    if valid { Ok(()) } else { Err(NameError::Nqn(excerpt(text))) }
}

/// Enough of a rejected value to recognize it.
pub(crate) fn excerpt(text: &str) -> String {
    match text.char_indices().nth(60) {
        Some((end, _)) => format!("{}...", &text[..end]),
        None => text.to_owned(),
    }
}

/// Free text as one bounded line that cannot steer a terminal.
pub fn one_line(text: &str) -> String {
    text[..text.floor_char_boundary(MAX_TEXT_BYTES)].replace(char::is_control, " ")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn names_are_safe_in_paths_and_commands() {
        for good in ["a", "7", "pvc-0_A.b", &"x".repeat(128)] {
            assert_eq!(check_name("volume", good), Ok(()));
        }
        for bad in ["", "-a", ".", "..", "a/b", "a b", "a\n", "é", "a;b", &"x".repeat(129)] {
            let message = check_name("volume", bad).unwrap_err().to_string();
            assert!(message.contains("volume name") && !message.contains('\n'), "{message}");
        }
    }

    #[test]
    fn nqns_are_what_linux_can_present() {
        assert_eq!(check_nqn("nqn.2014-08.org.nvmexpress:uuid:0d3c1b9e-58f2-4d0a-9c55-2f6a0e1d7b44"), Ok(()));
        for bad in ["", "nqn.", "host", "nqn.a b", "nqn.a,b", "nqn.a\0", &format!("nqn.{}", "é".repeat(110))] {
            assert!(check_nqn(bad).is_err(), "{bad:?}");
        }
    }

    #[test]
    fn free_text_is_cut_between_characters() {
        assert_eq!(one_line("a\n\x1b[2Jb"), "a  [2Jb");
        assert_eq!(one_line(&"€".repeat(1000)).len(), 1023);
    }
}
