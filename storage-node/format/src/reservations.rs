//! Persistent reservations, in a journal record and in the root.

use bytes::{Buf, BufMut, Bytes};
use varve_types::{ReservationKind, Reservations};

use crate::{
    FormatError,
    codec::{Decoded, get_array, get_list, put_list, require},
};

const NOT_HELD: u8 = 0;

pub(crate) fn put(reservations: &Reservations, out: &mut Vec<u8>) {
    out.put_u32_le(reservations.generation);
    put_list(out, &Vec::from_iter(&reservations.registrants), |(host, key), out| {
        out.put_slice(*host);
        out.put_u64_le(**key);
    });
    out.put_u8(reservations.held.map_or(NOT_HELD, |(kind, _)| kind as u8));
    reservations.held.inspect(|(_, holder)| out.put_slice(holder));
}

pub(crate) fn get(input: &mut Bytes) -> Decoded<Reservations> {
    let generation = input.try_get_u32_le()?;
    let registrants = get_list(input, |input| Ok((get_array(input)?, input.try_get_u64_le()?)))?;
    require(registrants.len() <= Reservations::MAX_REGISTRANTS, "number of registrants")?;
    let held = match input.try_get_u8()? {
        NOT_HELD => None,
        code => {
            let unknown = FormatError::Unsupported { what: "reservation type", value: code.into() };
            Some((ReservationKind::from_code(code).ok_or(unknown)?, get_array(input)?))
        }
    };
    require(held.is_none_or(|(_, holder)| registrants.iter().any(|(host, _)| *host == holder)), "holder")?;
    Ok(Reservations { generation, registrants: registrants.into_iter().collect(), held })
}
