//! Reed-Solomon coding. This is the only file that knows which library does it.
//!
//! The matrix is part of the stored format: a replacement must pass the test below unchanged.

use reed_solomon_erasure::galois_8::ReedSolomon;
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

/// Works on columns: one page from each strip of a row, at the same offset.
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

    /// Rebuilds data slot `wanted` from k others. `column` has one place for each slot.
    pub(crate) fn decode(&self, mut column: Vec<Option<Vec<u8>>>, wanted: usize) -> Option<Vec<u8>> {
        self.code.as_ref()?.reconstruct_data(&mut column).ok()?;
        column.swap_remove(wanted)
    }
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
    fn any_k_slots_give_back_the_data() {
        let mut random = fastrand::Rng::with_seed(1);
        for (k, m) in (1..=16).flat_map(|k| (1..=4).map(move |m| (k, m))) {
            let scheme = Scheme::new(k, m).unwrap();
            let data: Vec<Vec<u8>> = (0..k).map(|_| (0..4096).map(|_| random.u8(..)).collect()).collect();
            let column = [data.clone(), encode(scheme, &data)].concat();
            for wanted in 0..data.len() {
                let mut rest: Vec<_> = column.iter().cloned().map(Some).collect();
                rest[wanted] = None;
                while rest.iter().flatten().count() > data.len() {
                    rest[random.usize(..column.len())] = None;
                }
                assert_eq!(Coder::new(scheme).decode(rest, wanted).as_ref(), Some(&data[wanted]), "{scheme}");
            }
        }
    }
}
