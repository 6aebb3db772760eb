//! Reed-Solomon coding. This is the only file that knows which library does it.
//!
//! The matrix is part of the stored format: a replacement must pass the test below unchanged.

use reed_solomon_erasure::galois_8::{self, ReedSolomon};
use varve_types::Scheme;

#[derive(Debug, thiserror::Error)]
#[error("this processor lacks {0}, which erasure coding needs: use Intel Haswell, AMD Zen or newer")]
pub struct UnsupportedCpu(&'static str);

/// The library's C is compiled for Haswell, and would die of an illegal instruction on anything older.
pub fn check_cpu() -> Result<(), UnsupportedCpu> {
    #[cfg(target_arch = "x86_64")]
    for (name, present) in [("AVX2", is_x86_feature_detected!("avx2")), ("BMI2", is_x86_feature_detected!("bmi2"))] {
        if !present {
            return Err(UnsupportedCpu(name));
        }
    }
    Ok(())
}

/// Works on columns: a part of each strip of a row, all at the same offset and of the same length.
pub(crate) struct Coder {
    /// `None` without parity.
    code: Option<ReedSolomon>,
}

impl Coder {
    pub(crate) fn new(scheme: Scheme) -> Self {
        let code = || ReedSolomon::new(scheme.data().into(), scheme.parity().into()).expect("schemes are in range");
        Self { code: (scheme.parity() > 0).then(code) }
    }

    pub(crate) fn encode(&self, data: &[&[u8]], parity: &mut [&mut [u8]]) {
        if let Some(code) = &self.code {
            code.encode_sep(data, parity).expect("a column has k+m pages of one size");
        }
    }
}

/// Fills `out` with slot `wanted`, data or parity, from exactly k others, each given with its slot.
pub fn decode(known: &[(usize, &[u8])], wanted: usize, out: &mut [u8]) {
    out.fill(0);
    for (slot, part) in known {
        galois_8::mul_slice_xor(weight(known.iter().map(|(slot, _)| *slot), *slot, wanted), part, out);
    }
}

/// A column is the values of one polynomial at the points 0 to k+m-1, so this is Lagrange's basis at `wanted`.
fn weight(known: impl Iterator<Item = usize>, slot: usize, wanted: usize) -> u8 {
    let apart = |a: usize, b: usize| u8::try_from(a ^ b).expect("a scheme has few slots");
    let others = known.filter(|other| *other != slot);
    others.fold(1, |product, other| galois_8::mul(product, galois_8::div(apart(wanted, other), apart(slot, other))))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn encode(scheme: Scheme, data: &[Vec<u8>]) -> Vec<Vec<u8>> {
        let mut parity = vec![vec![0; data[0].len()]; scheme.parity().into()];
        let data: Vec<&[u8]> = data.iter().map(Vec::as_slice).collect();
        Coder::new(scheme).encode(&data, &mut parity.iter_mut().map(Vec::as_mut_slice).collect::<Vec<_>>());
        parity
    }

    fn multiply(a: u8, b: u8) -> u8 {
        let double = |x: u8| (x << 1) ^ if x < 0x80 { 0 } else { 0x1d };
        (0..8).rev().fold(0, |sum, bit| double(sum) ^ if b >> bit & 1 == 1 { a } else { 0 })
    }

    /// Slot s of a column is the value at s of the polynomial that passes through the data slots.
    #[test]
    fn parity_is_what_the_format_says() {
        let divide = |a, b| (0..=255).find(|quotient| multiply(*quotient, b) == a).unwrap();
        for k in 1..=Scheme::MAX_DATA {
            let data: Vec<Vec<u8>> = (0..k).map(|slot| vec![slot.wrapping_mul(37) ^ 0xa5; 64]).collect();
            for (slot, found) in (k..).zip(encode(Scheme::new(k.into(), 4).unwrap(), &data)) {
                let basis = |i: u8| (0..k).filter(|j| *j != i).fold(1, |all, j| multiply(all, divide(slot ^ j, i ^ j)));
                let expected = (0..k).fold(0, |sum, i| sum ^ multiply(data[usize::from(i)][0], basis(i)));
                assert_eq!(found, [expected; 64], "k = {k}, slot {slot}");
            }
        }
    }

    #[test]
    fn any_k_slots_give_back_any_other() {
        let mut random = fastrand::Rng::with_seed(1);
        for (k, m) in (1..=16).flat_map(|k| (1..=4).map(move |m| (k, m))) {
            let scheme = Scheme::new(k, m).unwrap();
            let data: Vec<Vec<u8>> = (0..k).map(|_| (0..4096).map(|_| random.u8(..)).collect()).collect();
            let column = [data.clone(), encode(scheme, &data)].concat();
            for wanted in 0..column.len() {
                let mut rest: Vec<_> =
                    column.iter().map(Vec::as_slice).enumerate().filter(|(slot, _)| *slot != wanted).collect();
                random.shuffle(&mut rest);
                let mut found = vec![7; 4096];
                decode(&rest[..data.len()], wanted, &mut found);
                assert!(found == column[wanted], "{scheme}");
            }
        }
    }
}
