//! Reading a fuzzer's bytes as a script, and mending checksums.

/// Steps end at a marker and have no length, so that a mutation within one leaves the others as they were.
const MARKER: [u8; 4] = *b"\n--\n";
const MAX_STEPS: usize = 64;

/// Each step's first byte, which says what to do, and the rest.
pub(crate) fn steps(mut input: &[u8]) -> impl Iterator<Item = (u8, &[u8])> {
    let parts = std::iter::from_fn(move || {
        let end = input.windows(MARKER.len()).position(|window| window == MARKER);
        let part = (!input.is_empty()).then(|| &input[..end.unwrap_or(input.len())]);
        input = end.map_or(&[], |end| &input[end + MARKER.len()..]);
        part
    });
    parts.filter_map(|part| part.split_first().map(|(action, rest)| (*action, rest))).take(MAX_STEPS)
}

pub(crate) fn script(steps: impl IntoIterator<Item = (u8, Vec<u8>)>) -> Vec<u8> {
    steps.into_iter().flat_map(|(action, rest)| [&[action][..], &rest, &MARKER].concat()).collect()
}

/// The next `N` bytes, with zeros for those that are lacking.
pub(crate) fn take<const N: usize>(input: &mut &[u8]) -> [u8; N] {
    let taken;
    (taken, *input) = input.split_at(N.min(input.len()));
    std::array::from_fn(|index| taken.get(index).copied().unwrap_or(0))
}

/// Overwrites as much as fits.
pub(crate) fn patch(bytes: &mut [u8], at: usize, patch: &[u8]) {
    bytes.iter_mut().skip(at).zip(patch).for_each(|(byte, new)| *byte = *new);
}

pub(crate) fn length(bytes: usize) -> [u8; 4] {
    u32::try_from(bytes).expect("inputs are small").to_le_bytes()
}

/// Makes the CRC-32 at `at` as right for `new` as it was for `old`, both cut to `covered`.
///
/// A CRC is affine, so this needs no knowledge of the secret or place that the checksum was seeded with.
pub(crate) fn carry_checksum(old: &[u8], new: &mut [u8], at: usize, covered: impl Fn(&[u8]) -> Vec<u8>) {
    let stored = u32::from_le_bytes(take(&mut &old[at..]));
    let carried = stored ^ crc32fast::hash(&covered(old)) ^ crc32fast::hash(&covered(new));
    patch(new, at, &carried.to_le_bytes());
}

/// For a page that ends with its checksum.
pub(crate) fn reseal_page(old: &[u8], new: &mut [u8]) {
    let end = old.len() - 4;
    carry_checksum(old, new, end, |page| page[..end].to_vec());
}
