//! Between a host's blocks and the stored ones: compressed, then encrypted, then checksummed.
//!
//! The tweak is the block's number, so a block can be moved, and shared with clones, without its key.

use std::cell::{Cell, RefCell};

use bytes::Bytes;
use openssl::{cipher::Cipher, cipher_ctx::CipherCtx, error::ErrorStack};
use varve_format::{BlockMeta, BlockNumber, FormatError, PAGE_BYTES};
use varve_types::{DataKey, Encoding, KeyId, SectorSize};

/// Room for what LZ4 makes of a block that does not shrink.
const SCRATCH_BYTES: usize = lz4_flex::block::get_maximum_output_size(PAGE_BYTES);

struct Xts {
    encrypting: CipherCtx,
    decrypting: CipherCtx,
}

impl Xts {
    fn new(key: &DataKey) -> Result<Self, ErrorStack> {
        let (mut encrypting, mut decrypting) = (CipherCtx::new()?, CipherCtx::new()?);
        encrypting.encrypt_init(Some(Cipher::aes_256_xts()), Some(&key.0), None)?;
        decrypting.decrypt_init(Some(Cipher::aes_256_xts()), Some(&key.0), None)?;
        Ok(Self { encrypting, decrypting })
    }

    fn encrypt(&mut self, block: BlockNumber, plain: &[u8], out: &mut Vec<u8>) {
        let tweaked = self.encrypting.encrypt_init(None, None, Some(&tweak(block)));
        tweaked.and_then(|()| self.encrypting.cipher_update_vec(plain, out)).expect("XTS takes any stored length");
    }

    fn decrypt(&mut self, block: BlockNumber, stored: &[u8]) -> Vec<u8> {
        let (tweaked, mut plain) = (self.decrypting.decrypt_init(None, None, Some(&tweak(block))), Vec::new());
        tweaked
            .and_then(|()| self.decrypting.cipher_update_vec(stored, &mut plain))
            .expect("XTS takes any stored length");
        plain
    }
}

fn tweak(block: BlockNumber) -> [u8; 16] {
    u128::from(block.0).to_le_bytes()
}

pub(crate) struct Codec {
    pub(crate) sector: SectorSize,
    pub(crate) compresses: Cell<bool>,
    key: Option<KeyId>,
    xts: RefCell<Option<Xts>>,
}

impl Codec {
    pub(crate) fn new(Encoding { sector, is_compressed, key }: Encoding) -> Self {
        Self { sector, compresses: Cell::new(is_compressed), key, xts: RefCell::default() }
    }

    pub(crate) fn encoding(&self) -> Encoding {
        Encoding { sector: self.sector, is_compressed: self.compresses.get(), key: self.key }
    }

    pub(crate) fn is_locked(&self) -> bool {
        self.key.is_some() && self.xts.borrow().is_none()
    }

    /// Any other key than the volume's own leaves it locked.
    pub(crate) fn unlock(&self, key: &DataKey) {
        if self.is_locked() && self.key == Some(key.id()) {
            let xts = Xts::new(key).inspect_err(|error| tracing::error!(%error, "OpenSSL refuses a volume's key"));
            self.xts.replace(xts.ok());
        }
    }

    /// Whole blocks from `start` on, as they are stored, end to end.
    pub(crate) fn encode(&self, start: BlockNumber, data: Bytes) -> (Vec<BlockMeta>, Bytes) {
        assert!(!self.is_locked(), "a locked volume takes no commands");
        if self.key.is_none() && !self.compresses.get() {
            return (data.chunks(PAGE_BYTES).map(BlockMeta::of).collect(), data);
        }
        let (mut xts, mut stored) = (self.xts.borrow_mut(), Vec::with_capacity(data.len()));
        let mut scratch = self.compresses.get().then_some([0; SCRATCH_BYTES]);
        let encode = |(plain, block): (&[u8], u64)| {
            let (bytes, from) = (scratch.as_mut().and_then(|it| compress(plain, it)).unwrap_or(plain), stored.len());
            match &mut *xts {
                Some(xts) => xts.encrypt(BlockNumber(block), bytes, &mut stored),
                None => stored.extend_from_slice(bytes),
            }
            BlockMeta::of(&stored[from..])
        };
        (data.chunks(PAGE_BYTES).zip(start.0..).map(encode).collect(), stored.into())
    }

    /// `stored` has passed its checksum.
    pub(crate) fn decode(&self, block: BlockNumber, mut stored: Bytes) -> Result<Bytes, FormatError> {
        if self.key.is_some() {
            stored = self
                .xts
                .borrow_mut()
                .as_mut()
                .expect("a locked volume takes no commands")
                .decrypt(block, &stored)
                .into();
        }
        if stored.len() == PAGE_BYTES {
            return Ok(stored);
        }
        let mut plain = vec![0; PAGE_BYTES];
        match lz4_flex::block::decompress_into(&stored, &mut plain) {
            Ok(PAGE_BYTES) => Ok(plain.into()),
            _ => Err(FormatError::Invalid("compressed block")),
        }
    }
}

/// `None` if it does not shrink enough.
fn compress<'a>(plain: &[u8], scratch: &'a mut [u8; SCRATCH_BYTES]) -> Option<&'a [u8]> {
    let len = lz4_flex::block::compress_into(plain, scratch).ok()?;
    (BlockMeta::MIN_PACKED_BYTES..=BlockMeta::MAX_PACKED_BYTES).contains(&len).then(|| &scratch[..len])
}

#[cfg(test)]
mod tests {
    use super::*;

    fn unlocked(key: &DataKey, is_compressed: bool) -> Codec {
        let codec = Codec::new(Encoding { is_compressed, key: Some(key.id()), ..Encoding::default() });
        codec.unlock(&DataKey(std::array::from_fn(|index| index.to_le_bytes()[0])));
        assert!(codec.is_locked(), "another key opens it");
        codec.unlock(key);
        codec
    }

    /// Vector 10 of IEEE 1619. Its data unit has 512 bytes, and those of a longer one begin in the same way.
    #[test]
    fn the_cipher_is_aes_256_xts_with_the_block_number_as_its_tweak() {
        let digits = "27182818284590452353602874713526624977572470936999595749669676273141592653589793238462643383279502\
                      884197169399375105820974944592";
        let key = DataKey(std::array::from_fn(|at| u8::from_str_radix(&digits[2 * at..][..2], 16).unwrap()));
        let (_, stored) = unlocked(&key, false).encode(BlockNumber(0xff), (0..=255).cycle().take(PAGE_BYTES).collect());
        assert_eq!(stored[..16], 0x1c3b_3a10_2f77_0386_e483_6c99_e370_cf9b_u128.to_be_bytes());
    }

    #[test]
    fn only_blocks_that_shrink_are_compressed_and_all_come_back() {
        let (rng, mut data) = (&mut fastrand::Rng::with_seed(1), vec![0; 4 * PAGE_BYTES]);
        for (block, noise_bytes) in data.chunks_mut(PAGE_BYTES).zip([0, 2000, 3800, PAGE_BYTES]) {
            rng.fill(&mut block[..noise_bytes]);
        }
        let codec = unlocked(&DataKey(std::array::from_fn(|_| rng.u8(..))), true);
        let (blocks, mut stored) = codec.encode(BlockNumber(7), data.clone().into());
        assert_eq!(blocks.iter().map(|meta| meta.is_packed()).collect::<Vec<_>>(), [true, true, false, false]);
        for ((meta, plain), block) in blocks.iter().zip(data.chunks(PAGE_BYTES)).zip(7..) {
            assert_eq!(codec.decode(BlockNumber(block), stored.split_to(meta.bytes())).unwrap(), plain);
        }
        assert!(codec.decode(BlockNumber(0), vec![0; 100].into()).is_err());
    }
}
