//! The status field of a completion.

use std::fmt;

/// A status code with its type and its Do Not Retry bit.
///
/// A host fails a command for good on that bit, and Linux deletes a controller whose reconnect meets it. So it is
/// set only where the same command can never succeed.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Status(u16);

const DO_NOT_RETRY: u16 = 0x4000;
const CODE_MASK: u16 = 0x7ff;
const PATH_TYPE: u16 = 0x3;

macro_rules! statuses {
    ($($name:ident = $bits:expr, $text:literal;)*) => {
        impl Status {
            $(pub const $name: Self = Self($bits);)*

            fn name(self) -> &'static str {
                [$((Self::$name, $text)),*]
                    .into_iter()
                    .find(|(known, _)| known.code() == self.code())
                    .map_or("Unknown Status", |(_, text)| text)
            }
        }
    };
}

statuses! {
    SUCCESS = 0, "Success";
    INVALID_OPCODE = 0x001 | DO_NOT_RETRY, "Invalid Command Opcode";
    INVALID_FIELD = 0x002 | DO_NOT_RETRY, "Invalid Field in Command";
    ABORT_REQUESTED = 0x007, "Command Abort Requested";
    INVALID_NAMESPACE = 0x00b | DO_NOT_RETRY, "Invalid Namespace or Format";
    SEQUENCE_ERROR = 0x00c, "Command Sequence Error";
    SGL_LENGTH_INVALID = 0x00f | DO_NOT_RETRY, "Data SGL Length Invalid";
    SGL_TYPE_INVALID = 0x011 | DO_NOT_RETRY, "SGL Descriptor Type Invalid";
    SGL_OFFSET_INVALID = 0x016 | DO_NOT_RETRY, "SGL Offset Invalid";
    HOST_ID_FORMAT = 0x018 | DO_NOT_RETRY, "Host Identifier Inconsistent Format";
    WRITE_PROTECTED = 0x020 | DO_NOT_RETRY, "Namespace is Write Protected";
    TRANSIENT_TRANSPORT_ERROR = 0x022, "Transient Transport Error";
    LBA_OUT_OF_RANGE = 0x080 | DO_NOT_RETRY, "LBA Out of Range";
    CAPACITY_EXCEEDED = 0x081 | DO_NOT_RETRY, "Capacity Exceeded";
    RESERVATION_CONFLICT = 0x083 | DO_NOT_RETRY, "Reservation Conflict";
    EVENT_LIMIT_EXCEEDED = 0x105 | DO_NOT_RETRY, "Asynchronous Event Request Limit Exceeded";
    INVALID_LOG_PAGE = 0x109 | DO_NOT_RETRY, "Invalid Log Page";
    FEATURE_NOT_SAVEABLE = 0x10d | DO_NOT_RETRY, "Feature Identifier Not Saveable";
    FEATURE_NOT_CHANGEABLE = 0x10e | DO_NOT_RETRY, "Feature Not Changeable";
    CONNECT_INCOMPATIBLE_FORMAT = 0x180 | DO_NOT_RETRY, "Connect Incompatible Format";
    CONNECT_CONTROLLER_BUSY = 0x181, "Connect Controller Busy";
    CONNECT_INVALID_PARAMETERS = 0x182 | DO_NOT_RETRY, "Connect Invalid Parameters";
    CONNECT_INVALID_HOST = 0x184 | DO_NOT_RETRY, "Connect Invalid Host";
    AUTHENTICATION_REQUIRED = 0x191 | DO_NOT_RETRY, "Authentication Required";
    WRITE_FAULT = 0x280 | DO_NOT_RETRY, "Write Fault";
    UNRECOVERED_READ_ERROR = 0x281 | DO_NOT_RETRY, "Unrecovered Read Error";
    INTERNAL_PATH_ERROR = 0x300, "Internal Path Error";
    ANA_INACCESSIBLE = 0x302, "Asymmetric Access Inaccessible";
}

impl Status {
    /// The status code type and the status code, as `0xTCC`.
    pub const fn code(self) -> u16 {
        self.0 & CODE_MASK
    }

    pub const fn may_retry(self) -> bool {
        self.0 & DO_NOT_RETRY == 0
    }

    /// The command may succeed on another path, or on this one later.
    pub const fn is_path_error(self) -> bool {
        self.code() >> 8 == PATH_TYPE
    }

    pub(crate) const fn retryable(self) -> Self {
        Self(self.0 & !DO_NOT_RETRY)
    }

    /// Bit 0 of the field is the phase tag, which fabrics do not use.
    pub(crate) const fn from_field(field: u16) -> Self {
        Self((field >> 1) & (CODE_MASK | DO_NOT_RETRY))
    }

    pub(crate) const fn to_field(self) -> u16 {
        self.0 << 1
    }
}

impl fmt::Display for Status {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} ({:#05x})", self.name(), self.code())
    }
}

impl fmt::Debug for Status {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{self}{}", if self.may_retry() { "" } else { ", do not retry" })
    }
}
