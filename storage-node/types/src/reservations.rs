//! A volume's persistent reservations, as they are stored. The NVMe target has their rules.

use std::collections::BTreeMap;

/// What a host calls itself when it connects.
pub type HostId = [u8; 16];

/// With the numbers that NVMe gives them.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ReservationKind {
    WriteExclusive = 1,
    ExclusiveAccess = 2,
    WriteExclusiveRegistrantsOnly = 3,
    ExclusiveAccessRegistrantsOnly = 4,
    WriteExclusiveAllRegistrants = 5,
    ExclusiveAccessAllRegistrants = 6,
}

impl ReservationKind {
    pub fn from_code(code: u8) -> Option<Self> {
        let all = [
            Self::WriteExclusive,
            Self::ExclusiveAccess,
            Self::WriteExclusiveRegistrantsOnly,
            Self::ExclusiveAccessRegistrantsOnly,
            Self::WriteExclusiveAllRegistrants,
            Self::ExclusiveAccessAllRegistrants,
        ];
        all.into_iter().find(|kind| *kind as u8 == code)
    }
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Reservations {
    /// Rises with each command that may change the registrants, and wraps.
    pub generation: u32,
    /// Each with its key. At most [`Reservations::MAX_REGISTRANTS`].
    pub registrants: BTreeMap<HostId, u64>,
    /// The holder is a registrant. For the kinds that all of them hold, it is any one.
    pub held: Option<(ReservationKind, HostId)>,
}

impl Reservations {
    pub const MAX_REGISTRANTS: usize = 63;
}
