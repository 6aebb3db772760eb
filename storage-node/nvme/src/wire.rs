//! The bytes of NVMe over TCP, for both ends. Nothing here knows a socket or a clock.
//!
//! Layouts follow NVMe 1.4, NVMe over Fabrics 1.1 and its TCP binding, and are little-endian.

pub(crate) mod chap;
pub(crate) mod command;
pub(crate) mod identify;
pub(crate) mod log;
pub(crate) mod pdu;
pub(crate) mod reservation;
pub(crate) mod status;

/// The name under which every target answers discovery.
pub const DISCOVERY_NQN: &str = "nqn.2014-08.org.nvmexpress.discovery";

pub(crate) const MAX_NQN_BYTES: usize = 223;

/// The unit of controller memory pages, in which transfer limits are stated.
pub(crate) const PAGE_BYTES: u32 = 4096;

/// A fixed-width text field. Text that does not fit is cut.
pub(crate) fn padded<const WIDTH: usize>(text: &str, pad: u8) -> [u8; WIDTH] {
    let mut field = [pad; WIDTH];
    let len = text.len().min(WIDTH);
    field[..len].copy_from_slice(&text.as_bytes()[..len]);
    field
}

/// The text of a field up to its first NUL, or `None` if that is not UTF-8.
pub(crate) fn terminated(field: &[u8]) -> Option<&str> {
    str::from_utf8(field.split(|byte| *byte == 0).next()?).ok()
}

/// The text of a field that may be padded with spaces or NULs.
pub(crate) fn trimmed(field: &[u8]) -> Option<&str> {
    terminated(field).map(str::trim_end)
}

/// The low and high halves of a dword.
pub(crate) fn halves(dword: u32) -> (u16, u16) {
    ((dword & 0xffff) as u16, (dword >> 16) as u16)
}

/// Declares a layout that has no padding and no invalid bit patterns, and checks its size and key offsets.
macro_rules! layout {
    ($(#[$doc:meta])* $name:ident[$size:expr] {
        $($(#[$field_doc:meta])* $field:ident $(@ $offset:literal)?: $type:ty,)*
    }) => {
        $(#[$doc])*
        #[derive(Clone, Copy, Debug, PartialEq, Eq)]
        #[derive(zerocopy::FromBytes, zerocopy::IntoBytes, zerocopy::KnownLayout)]
        #[derive(zerocopy::Immutable, zerocopy::Unaligned)]
        #[repr(C)]
        pub(crate) struct $name {
            $($(#[$field_doc])* pub(crate) $field: $type,)*
        }

        const _: () = {
            assert!(size_of::<$name>() == $size);
            $($(assert!(std::mem::offset_of!($name, $field) == $offset);)?)*
        };
    };
}
use layout;
