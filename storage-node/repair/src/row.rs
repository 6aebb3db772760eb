//! Working out one strip of a row from whatever strips of it can be had.

use bytes::Bytes;
use itertools::Itertools;
use varve_device::StripCheck;
use varve_format::ShardHeader;
use varve_io::AlignedBuf;
use varve_segment::decode;
use varve_types::Scheme;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Trust {
    /// It has this checksum, as it should.
    Vouched(u32),
    /// Nothing says whether it is right.
    Unknown,
    /// It follows from strips that nothing confirmed, so its agreeing with them proves nothing.
    Guessed,
    /// It is wrong somewhere. Its other pages may still serve a reader, who has a checksum for each.
    Damaged,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Strip {
    pub(crate) slot: u8,
    pub(crate) bytes: Bytes,
    pub(crate) trust: Trust,
}

impl Strip {
    pub(crate) fn checked(slot: u8, bytes: Bytes, check: StripCheck) -> Self {
        let trust = match check {
            StripCheck::Crc(crc) if crc == crc32fast::hash(&bytes) => Trust::Vouched(crc),
            StripCheck::Crc(_) | StripCheck::Unreadable => Trust::Damaged,
            // A header cannot tell this checksum from none.
            StripCheck::Unknown | StripCheck::Guessed if crc32fast::hash(&bytes) == ShardHeader::UNKNOWN_CRC => {
                Trust::Vouched(ShardHeader::UNKNOWN_CRC)
            }
            StripCheck::Unknown => Trust::Unknown,
            StripCheck::Guessed => Trust::Guessed,
        };
        Self { slot, bytes, trust }
    }

    pub(crate) fn vouched(slot: u8, bytes: Bytes) -> Self {
        Self { slot, trust: Trust::Vouched(crc32fast::hash(&bytes)), bytes }
    }

    pub(crate) fn is_vouched(&self) -> bool {
        matches!(self.trust, Trust::Vouched(_))
    }

    /// The checksum to store with it. A damaged strip gets a wrong one, and so stays known for what it is.
    pub(crate) fn stored_crc(&self) -> Option<u32> {
        match self.trust {
            Trust::Vouched(crc) => Some(crc),
            Trust::Unknown | Trust::Guessed => None,
            Trust::Damaged => Some(!crc32fast::hash(&self.bytes)),
        }
    }
}

/// The most trusted strip of each slot, most trusted first.
fn best_of_each(strips: &[Strip]) -> Vec<&Strip> {
    let rank = |strip: &&Strip| Some(strip.trust).filter(|_| !strip.is_vouched());
    strips.iter().sorted_by_key(rank).unique_by(|strip| strip.slot).collect()
}

fn strip_of(slot: u8, basis: &[&Strip]) -> Bytes {
    if let Some(own) = basis.iter().find(|strip| strip.slot == slot) {
        return own.bytes.clone();
    }
    let known: Vec<_> = basis.iter().map(|strip| (strip.slot.into(), &strip.bytes[..])).collect();
    let mut bytes = AlignedBuf::recycled(basis[0].bytes.len());
    decode(&known, slot.into(), &mut bytes);
    bytes.freeze()
}

/// How many more slots must give a vouched strip before that of `slot` is certain.
pub(crate) fn lacking(scheme: Scheme, slot: u8, strips: &[Strip]) -> usize {
    let vouched = strips.iter().filter(|strip| strip.is_vouched()).fold(0u32, |slots, strip| slots | 1 << strip.slot);
    if vouched & 1 << slot != 0 { 0 } else { usize::from(scheme.data()).saturating_sub(vouched.count_ones() as usize) }
}

/// What is known of a row beside its strips.
#[derive(Clone, Copy)]
pub(crate) struct Circumstances {
    /// Rows of an open shard may be torn or unwritten, so strips that disagree show damage only in a sealed one.
    pub(crate) is_sealed: bool,
    /// No device that is away may yet bring another strip.
    pub(crate) heard_all: bool,
}

/// The best that can be said of `slot`. `None` if there is neither a strip of it, nor k others.
pub(crate) fn resolve(scheme: Scheme, slot: u8, strips: &[Strip], circumstances: Circumstances) -> Option<Strip> {
    let (k, best) = (usize::from(scheme.data()), best_of_each(strips));
    let own = best.iter().find(|strip| strip.slot == slot).map(|own| (*own).clone());
    if own.as_ref().is_some_and(Strip::is_vouched) {
        return own;
    }
    if lacking(scheme, slot, strips) == 0 {
        return Some(Strip::vouched(slot, strip_of(slot, &best[..k])));
    }
    let usable: Vec<_> = best.iter().copied().filter(|strip| strip.trust != Trust::Damaged).collect();
    let originals = usable.iter().take_while(|strip| strip.trust != Trust::Guessed).count();
    // A guess is a witness only when there will never be a better one: then no strip is left that it could outvote.
    let witnesses = if circumstances.heard_all && originals <= k { &usable[..] } else { &usable[..originals] };
    if let Some(basis) = confirmed_basis(k, witnesses) {
        return Some(Strip::vouched(slot, strip_of(slot, &basis)));
    }
    let trust = if originals > k && circumstances.is_sealed { Trust::Damaged } else { Trust::Guessed };
    match own {
        // Without parity there will never be anything to compare it with.
        Some(own) if own.trust == Trust::Unknown && scheme.parity() == 0 => Some(Strip::vouched(slot, own.bytes)),
        // It may be the one that is right, so it is not branded.
        Some(own) if own.trust != Trust::Damaged => Some(own),
        _ if usable.len() >= k => Some(Strip { slot, bytes: strip_of(slot, &usable[..k]), trust }),
        Some(own) => Some(own),
        None => (best.len() >= k).then(|| Strip { slot, bytes: strip_of(slot, &best[..k]), trust: Trust::Damaged }),
    }
}

/// k strips that one more agrees with. It leaves out each unknown one in turn, which finds a single wrong one.
fn confirmed_basis<'a>(k: usize, usable: &[&'a Strip]) -> Option<Vec<&'a Strip>> {
    let doubted = usable.iter().take(k).filter(|strip| !strip.is_vouched()).map(|strip| Some(strip.slot));
    [None].into_iter().chain(doubted).find_map(|left_out| {
        let others: Vec<_> = usable.iter().copied().filter(|strip| Some(strip.slot) != left_out).collect();
        let (basis, witnesses) = others.split_at_checked(k)?;
        witnesses.iter().any(|witness| strip_of(witness.slot, basis) == witness.bytes).then(|| basis.to_vec())
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    /// One letter for each slot: vouched, unknown, unknown and wrong, guessed, damaged, gone (-) or away (?). A guess
    /// follows from the first k strips that are there. Gives the like for slot 0, and x for a wrong guess.
    fn resolved(scheme: &str, slots: &str) -> char {
        let scheme: Scheme = scheme.parse().unwrap();
        let data: Vec<_> =
            (0..scheme.data()).map(|slot| Strip::vouched(slot, vec![slot * 29 + 3; 64].into())).collect();
        let right = |slot| strip_of(slot, &data.iter().collect::<Vec<_>>());
        let wrong = |slot: u8| right(slot).iter().zip(0..).map(|(byte, at)| byte ^ u8::from(at == slot)).collect();
        let strip = |(letter, slot)| match letter {
            'v' => Some(Strip::vouched(slot, right(slot))),
            'u' => Some(Strip::checked(slot, right(slot), StripCheck::Unknown)),
            'w' => Some(Strip::checked(slot, wrong(slot), StripCheck::Unknown)),
            'd' => Some(Strip::checked(slot, wrong(slot), StripCheck::Crc(crc32fast::hash(&right(slot))))),
            _ => None,
        };
        let mut strips: Vec<_> = slots.chars().zip(0..).filter_map(strip).collect();
        for (_, slot) in slots.chars().zip(0..).filter(|(letter, _)| *letter == 'g') {
            let basis: Vec<_> = strips.iter().take(scheme.data().into()).collect();
            strips.push(Strip::checked(slot, strip_of(slot, &basis), StripCheck::Guessed));
        }
        let circumstances = Circumstances { is_sealed: true, heard_all: !slots.contains('?') };
        match resolve(scheme, 0, &strips, circumstances).map(|strip| (strip.trust, strip.bytes == right(0))) {
            Some((Trust::Vouched(_), true)) => 'v',
            Some((Trust::Vouched(_), false)) => panic!("{slots} vouches for wrong bytes"),
            Some((Trust::Unknown, true)) => 'u',
            Some((Trust::Unknown, false)) => 'w',
            Some((Trust::Guessed, true)) => 'g',
            Some((Trust::Guessed, false)) => 'x',
            Some((Trust::Damaged, _)) => 'd',
            None => '-',
        }
    }

    #[test]
    fn a_strip_is_vouched_for_by_checksums_or_by_a_witness_and_never_otherwise() {
        for (scheme, slots, expected) in [
            ("2+1", "v--", 'v'),
            ("2+1", "-vv", 'v'),
            ("2+1", "dvv", 'v'),
            ("2+1", "wvv", 'v'),
            ("2+1", "uuu", 'v'),
            ("2+1", "uv-", 'u'),
            ("2+1", "-uv", 'g'),
            ("2+1", "-wv", 'x'),
            ("2+1", "guv", 'v'),
            ("2+2", "gwu?", 'x'),
            ("2+2", "uwug", 'u'),
            ("2+2", "gwuu", 'x'),
            ("4+2", "uwuug?", 'u'),
            ("4+2", "wuuugu", 'w'),
            ("4+2", "guuuuu", 'v'),
            ("2+1", "uwu", 'u'),
            ("2+1", "wuu", 'w'),
            ("2+1", "-dv", 'd'),
            ("2+1", "ddv", 'd'),
            ("2+1", "--v", '-'),
            ("4+2", "-vdvvv", 'v'),
            ("4+2", "wuuuuu", 'v'),
            ("4+2", "uuwuuv", 'v'),
            ("4+2", "-uwuuu", 'd'),
            ("1+1", "uu", 'v'),
            ("2+0", "u-", 'v'),
            ("2+0", "dv", 'd'),
        ] {
            assert_eq!(resolved(scheme, slots), expected, "{slots} in {scheme}");
        }
    }
}
