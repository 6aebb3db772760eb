//! What Reservation Report returns, in the form with 128-bit host identifiers that fabrics use.

use zerocopy::little_endian::{U16, U32, U64};

use super::layout;

layout! {
    ReportHeader[64] {
        generation: U32,
        kind: u8,
        registrants @ 5: U16,
        reserved_7: [u8; 2],
        survives_power_loss @ 9: u8,
        reserved_10: [u8; 54],
    }
}

layout! {
    Registrant[64] {
        controller: U16,
        holds @ 2: u8,
        reserved_3: [u8; 5],
        key @ 8: U64,
        host @ 16: [u8; 16],
        reserved_32: [u8; 32],
    }
}
