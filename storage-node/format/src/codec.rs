//! Pieces that several structures share: checksummed pages, lists, varints and typed sections.

use bytes::{Buf, BufMut, Bytes, TryGetError};

use crate::{FORMAT_VERSION, PAGE_BYTES};

/// The one checksum algorithm: CRC-32 (IEEE).
pub(crate) const CHECKSUM_CRC32: u8 = 1;

/// Set in the type of a record or section that a reader may not skip.
pub(crate) const MUST_UNDERSTAND: u16 = 0x8000;
pub(crate) const SECTION_HEADER_BYTES: usize = 8;

#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum FormatError {
    #[error("it ends too early")]
    Truncated,
    #[error("its checksum is wrong")]
    Checksum,
    #[error("its {0} is invalid")]
    Invalid(&'static str),
    #[error("its {what} {value} needs a newer Varve")]
    Unsupported { what: &'static str, value: u64 },
}

impl From<TryGetError> for FormatError {
    fn from(_: TryGetError) -> Self {
        Self::Truncated
    }
}

pub(crate) type Decoded<T> = Result<T, FormatError>;

pub(crate) fn require(holds: bool, field: &'static str) -> Decoded<()> {
    if holds { Ok(()) } else { Err(FormatError::Invalid(field)) }
}

/// For fields of which this version knows one value.
pub(crate) fn require_known(value: impl Into<u64>, known: impl Into<u64>, what: &'static str) -> Decoded<()> {
    let value = value.into();
    if value == known.into() { Ok(()) } else { Err(FormatError::Unsupported { what, value }) }
}

pub(crate) fn checksum<'a>(parts: impl IntoIterator<Item = &'a [u8]>) -> u32 {
    let mut hasher = crc32fast::Hasher::new();
    parts.into_iter().for_each(|part| hasher.update(part));
    hasher.finalize()
}

/// Pads `body` to a page that ends with the checksum of `seed` and all before it.
///
/// The seed is not stored. It says where the page belongs, so one that is stale or misplaced fails its check.
pub(crate) fn seal_page(mut body: Vec<u8>, seed: &[u8]) -> Vec<u8> {
    assert!(body.len() <= PAGE_BYTES - 4, "the page overflows");
    body.reserve_exact(PAGE_BYTES - body.len());
    body.resize(PAGE_BYTES - 4, 0);
    let crc = checksum([seed, &body]);
    body.put_u32_le(crc);
    body
}

pub(crate) fn open_page<'a>(page: &'a [u8], seed: &[u8]) -> Decoded<&'a [u8]> {
    let (body, crc) = page.split_last_chunk().filter(|_| page.len() == PAGE_BYTES).ok_or(FormatError::Truncated)?;
    if checksum([seed, body]) == u32::from_le_bytes(*crc) { Ok(body) } else { Err(FormatError::Checksum) }
}

/// A document is of any length: a magic, the version, a body, and the checksum of all those.
pub(crate) fn begin_document(magic: [u8; 8]) -> Vec<u8> {
    [&magic[..], &FORMAT_VERSION.to_le_bytes()].concat()
}

pub(crate) fn seal_document(mut out: Vec<u8>) -> Vec<u8> {
    let crc = checksum([&out[..]]);
    out.put_u32_le(crc);
    out
}

pub(crate) fn open_document(bytes: &Bytes, magic: [u8; 8]) -> Decoded<Bytes> {
    let (body, crc) = bytes.split_last_chunk().ok_or(FormatError::Truncated)?;
    let mut input = bytes.slice_ref(body.strip_prefix(&magic).ok_or(FormatError::Invalid("magic"))?);
    if checksum([body]) != u32::from_le_bytes(*crc) {
        return Err(FormatError::Checksum);
    }
    require_known(input.try_get_u32_le()?, FORMAT_VERSION, "version").map(|()| input)
}

pub(crate) fn get_array<const N: usize>(input: &mut impl Buf) -> Decoded<[u8; N]> {
    let mut bytes = [0; N];
    input.try_copy_to_slice(&mut bytes)?;
    Ok(bytes)
}

pub(crate) fn length(len: usize) -> u32 {
    u32::try_from(len).expect("stored structures are bounded far below 4 GiB")
}

pub(crate) fn put_list<T>(out: &mut Vec<u8>, items: &[T], put: impl Fn(&T, &mut Vec<u8>)) {
    out.put_u32_le(length(items.len()));
    items.iter().for_each(|item| put(item, out));
}

/// Grows with what is really there, so a false count cannot claim memory.
pub(crate) fn get_list<B: Buf, T>(input: &mut B, get: impl Fn(&mut B) -> Decoded<T>) -> Decoded<Vec<T>> {
    (0..input.try_get_u32_le()?).map(|_| get(input)).collect()
}

pub(crate) fn put_varint(out: &mut Vec<u8>, mut value: u64) {
    while value >= 0x80 {
        out.push(value.to_le_bytes()[0] | 0x80);
        value >>= 7;
    }
    out.push(value.to_le_bytes()[0]);
}

pub(crate) fn get_varint<T: TryFrom<u64>>(input: &mut impl Buf) -> Decoded<T> {
    let mut value = 0;
    for shift in (0..63).step_by(7) {
        let byte = input.try_get_u8()?;
        value |= u64::from(byte & 0x7f) << shift;
        if byte < 0x80 {
            return T::try_from(value).map_err(|_| FormatError::Invalid("number"));
        }
    }
    Err(FormatError::Invalid("number"))
}

pub(crate) fn put_section(out: &mut Vec<u8>, kind: u16, put_body: impl FnOnce(&mut Vec<u8>)) {
    out.put_u16_le(kind);
    out.put_bytes(0, SECTION_HEADER_BYTES - 2);
    let start = out.len();
    put_body(out);
    let len = length(out.len() - start);
    out[start - 4..start].copy_from_slice(&len.to_le_bytes());
}

pub(crate) fn get_section(input: &mut Bytes) -> Decoded<(u16, Bytes)> {
    let kind = input.try_get_u16_le()?;
    input.try_get_u16_le()?;
    let len = input.try_get_u32_le()? as usize;
    if len > input.len() {
        return Err(FormatError::Truncated);
    }
    Ok((kind, input.split_to(len)))
}

pub(crate) fn skip_unknown(kind: u16, what: &'static str) -> Decoded<()> {
    if kind & MUST_UNDERSTAND == 0 { Ok(()) } else { Err(FormatError::Unsupported { what, value: kind.into() }) }
}
