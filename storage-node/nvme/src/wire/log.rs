//! Log pages, and the notices that say one has changed.

use zerocopy::little_endian::{U16, U32, U64, U128};

use super::layout;

pub(crate) mod page {
    pub(crate) const ERRORS: u8 = 0x01;
    pub(crate) const HEALTH: u8 = 0x02;
    pub(crate) const FIRMWARE: u8 = 0x03;
    pub(crate) const CHANGED_NAMESPACES: u8 = 0x04;
    pub(crate) const EFFECTS: u8 = 0x05;
    pub(crate) const ANA: u8 = 0x0c;
    pub(crate) const DISCOVERY: u8 = 0x70;
    pub(crate) const RESERVATION_NOTICE: u8 = 0x80;
}

/// In dword 10 of Get Log Page: reading the page does not clear its event.
pub(crate) const RETAIN_EVENT: u32 = 1 << 15;

/// An asynchronous event.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Notice {
    NamespaceChanged,
    AnaChanged,
    DiscoveryChanged,
}

impl Notice {
    pub(crate) const ALL: [Self; 3] = [Self::NamespaceChanged, Self::AnaChanged, Self::DiscoveryChanged];

    /// Its bit among the events that a controller supports and that a host enables.
    pub(crate) const fn bit(self) -> u32 {
        match self {
            Self::NamespaceChanged => 1 << 8,
            Self::AnaChanged => 1 << 11,
            Self::DiscoveryChanged => 1 << 31,
        }
    }

    pub(crate) const fn page(self) -> u8 {
        match self {
            Self::NamespaceChanged => page::CHANGED_NAMESPACES,
            Self::AnaChanged => page::ANA,
            Self::DiscoveryChanged => page::DISCOVERY,
        }
    }

    /// The result with which an Asynchronous Event Request reports it.
    pub(crate) const fn result(self) -> u32 {
        const NOTICE_TYPE: u8 = 2;
        let information = match self {
            Self::NamespaceChanged => 0x00,
            Self::AnaChanged => 0x03,
            Self::DiscoveryChanged => 0xf0,
        };
        u32::from_le_bytes([NOTICE_TYPE, information, self.page(), 0])
    }
}

layout! {
    ErrorEntry[64] {
        count: U64,
        queue: U16,
        command: U16,
        status @ 12: U16,
        parameter: U16,
        block @ 16: U64,
        namespace @ 24: U32,
        reserved: u8,
        transport @ 29: u8,
        reserved_end: [u8; 34],
    }
}

layout! {
    Health[512] {
        wear_and_temperature: [u8; 32],
        /// In thousands of 512 bytes, rounded up.
        units_read @ 32: U128,
        units_written: U128,
        reads @ 64: U128,
        writes: U128,
        power: [u8; 64],
        media_errors @ 160: U128,
        logged_errors @ 176: U128,
        reserved: [u8; 320],
    }
}

layout! {
    Firmware[512] {
        active_slot: u8,
        reserved: [u8; 7],
        first_revision @ 8: [u8; 8],
        reserved_end: [u8; 496],
    }
}

layout! {
    /// Indexed by opcode.
    Effects[4096] {
        admin: [U32; 256],
        io @ 1024: [U32; 256],
        reserved: [u8; 2048],
    }
}

impl Effects {
    pub(crate) const SUPPORTED: u32 = 1;
    pub(crate) const CHANGES_BLOCKS: u32 = 2;
}

layout! {
    AnaHeader[16] {
        changes: U64,
        groups @ 8: U16,
        reserved: [u8; 6],
    }
}

layout! {
    /// The ids of its namespaces follow it.
    AnaGroup[32] {
        group: U32,
        namespaces: U32,
        changes: U64,
        state @ 16: u8,
        reserved: [u8; 15],
    }
}

impl AnaGroup {
    pub(crate) const OPTIMIZED: u8 = 1;
    pub(crate) const INACCESSIBLE: u8 = 3;
}

/// The size of the discovery log's header, and of each entry after it.
pub(crate) const DISCOVERY_RECORD_BYTES: usize = 1024;

layout! {
    DiscoveryHeader[DISCOVERY_RECORD_BYTES] {
        generation: U64,
        entries @ 8: U64,
        format: U16,
        reserved: [u8; 1006],
    }
}

layout! {
    DiscoveryEntry[DISCOVERY_RECORD_BYTES] {
        transport: u8,
        family: u8,
        subsystem_kind: u8,
        requirements: u8,
        port_id @ 4: U16,
        controller: U16,
        admin_entries @ 8: U16,
        reserved_10: [u8; 22],
        service @ 32: [u8; 32],
        reserved_64: [u8; 192],
        subsystem @ 256: [u8; 256],
        address @ 512: [u8; 256],
        security: [u8; 256],
    }
}

pub(crate) const TRANSPORT_TCP: u8 = 3;

impl DiscoveryEntry {
    pub(crate) const IPV4: u8 = 1;
    pub(crate) const IPV6: u8 = 2;
    pub(crate) const NVM_SUBSYSTEM: u8 = 2;
    pub(crate) const FLOW_CONTROL_OPTIONAL: u8 = 1 << 2;
}
