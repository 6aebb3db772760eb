//! What the Identify command returns. Fields keep the specification's abbreviations, which tools print.

use zerocopy::little_endian::{U16, U32, U64};

use super::layout;

pub(crate) const IDENTIFY_BYTES: u32 = 4096;

/// Which structure an Identify asks for.
pub(crate) mod structure {
    pub(crate) const NAMESPACE: u8 = 0x00;
    pub(crate) const CONTROLLER: u8 = 0x01;
    pub(crate) const ACTIVE_NAMESPACES: u8 = 0x02;
    pub(crate) const NAMESPACE_DESCRIPTORS: u8 = 0x03;
    pub(crate) const COMMAND_SET_NAMESPACE: u8 = 0x05;
    pub(crate) const COMMAND_SET_CONTROLLER: u8 = 0x06;
}

layout! {
    IdentifyController[4096] {
        vendor_ids: [u8; 4],
        sn @ 4: [u8; 20],
        mn @ 24: [u8; 40],
        fr @ 64: [u8; 8],
        reserved_72: [u8; 4],
        cmic @ 76: u8,
        mdts: u8,
        cntlid: U16,
        ver @ 80: U32,
        reserved_84: [u8; 8],
        oaes @ 92: U32,
        ctratt: U32,
        reserved_100: [u8; 11],
        cntrltype @ 111: u8,
        reserved_112: [u8; 146],
        acl @ 258: u8,
        aerl: u8,
        frmw: u8,
        lpa @ 261: u8,
        reserved_262: [u8; 58],
        kas @ 320: U16,
        reserved_322: [u8; 20],
        anatt @ 342: u8,
        anacap: u8,
        anagrpmax: U32,
        nanagrpid @ 348: U32,
        reserved_352: [u8; 160],
        sqes @ 512: u8,
        cqes: u8,
        maxcmd: U16,
        nn @ 516: U32,
        oncs: U16,
        reserved_522: [u8; 3],
        vwc @ 525: u8,
        reserved_526: [u8; 10],
        sgls @ 536: U32,
        mnan: U32,
        reserved_544: [u8; 224],
        subnqn @ 768: [u8; 256],
        reserved_1024: [u8; 768],
        ioccsz @ 1792: U32,
        iorcsz: U32,
        icdoff: U16,
        fcatt: u8,
        msdbd @ 1803: u8,
        reserved_1804: [u8; 2292],
    }
}

layout! {
    BlockFormat[4] {
        metadata_bytes: U16,
        /// The block size is two to this power.
        lbads: u8,
        performance: u8,
    }
}

layout! {
    IdentifyNamespace[4096] {
        nsze: U64,
        ncap: U64,
        nuse: U64,
        nsfeat @ 24: u8,
        nlbaf: u8,
        flbas @ 26: u8,
        reserved_27: [u8; 3],
        nmic @ 30: u8,
        rescap: u8,
        reserved_32: u8,
        dlfeat @ 33: u8,
        /// NAWUN and NAWUPF: the sectors, less one, that are written whole or not at all.
        atomic_units @ 34: [U16; 2],
        reserved_38: [u8; 2],
        /// The sectors, less one, between the boundaries that such a write cannot cross.
        nabsn @ 40: U16,
        reserved_42: [u8; 2],
        nabspf @ 44: U16,
        reserved_46: [u8; 18],
        /// NPWG, NPWA, NPDG and NPDA: the sectors, less one, that writes and deallocations are best made in.
        granularities @ 64: [U16; 4],
        reserved_72: [u8; 20],
        anagrpid @ 92: U32,
        reserved_96: [u8; 3],
        nsattr @ 99: u8,
        reserved_100: [u8; 4],
        nguid @ 104: [u8; 16],
        eui64: [u8; 8],
        lbaf @ 128: [BlockFormat; 16],
        reserved_192: [u8; 3904],
    }
}

layout! {
    /// A namespace identification descriptor of one of the two 16-byte kinds.
    NamespaceDescriptor[20] {
        kind: u8,
        len: u8,
        reserved: [u8; 2],
        id: [u8; 16],
    }
}

impl NamespaceDescriptor {
    pub(crate) const NGUID: u8 = 2;
    pub(crate) const UUID: u8 = 3;
}

layout! {
    /// The start of the NVM command set's own controller structure. Zero means no limit is stated.
    CommandSetLimits[16] {
        vsl: u8,
        wzsl: u8,
        reserved: [u8; 14],
    }
}
