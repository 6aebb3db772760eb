//! Diffie-Hellman for DH-HMAC-CHAP. Every value is big-endian and as long as the group, with its leading zeros.

use std::sync::LazyLock;

use openssl::{
    bn::BigNum,
    derive::Deriver,
    dh::Dh,
    error::ErrorStack,
    pkey::{PKey, Params, Private},
};

/// The group ffdhe2048 of RFC 7919.
static GROUP: LazyLock<Dh<Params>> = LazyLock::new(|| {
    Dh::params_from_pem(
        b"-----BEGIN DH PARAMETERS-----
MIIBCAKCAQEA//////////+t+FRYortKmq/cViAnPTzx2LnFg84tNpWp4TZBFGQz
+8yTnc4kmz75fS/jY2MMddj2gbICrsRhetPfHtXV/WVhJDP1H18GbtCFY2VVPe0a
87VXE15/V8k1mE8McODmi3fipona8+/och3xWKE2rec1MKzKT0g6eXq8CrGCsyT7
YdEIqUuyyOP7uWrat2DX9GgdT0Kj3jlN9K5W7edjcrsZCwenyO4KbXCeAvzhzffi
7MA0BM0oNC9hkXL+nOmFg/+OTxIy7vKBg8P+OxtMb61zO7X8vC7CIAXFjvGDfRaD
ssbzSibBsu/6iGtCOGEoXJf//////////wIBAg==
-----END DH PARAMETERS-----",
    )
    .expect("the parameters are well formed")
});
pub(super) const GROUP_BYTES: u16 = 256;
/// 256 bits are more than the group itself is worth, and take an eighth of the time of a full exponent.
pub(super) const EXPONENT_BYTES: usize = 32;

fn group() -> Result<Dh<Params>, ErrorStack> {
    Dh::from_pqg(GROUP.prime_p().to_owned()?, None, GROUP.generator().to_owned()?)
}

/// For one exchange.
pub(super) struct PrivateKey(Dh<Private>);

impl PrivateKey {
    pub(super) fn new(exponent: &[u8; EXPONENT_BYTES]) -> Result<Self, ErrorStack> {
        group()?.set_private_key(BigNum::from_slice(exponent)?).map(Self)
    }

    pub(super) fn public_value(&self) -> Result<Vec<u8>, ErrorStack> {
        self.0.public_key().to_vec_padded(GROUP_BYTES.into())
    }

    /// Not by `Dh::compute_key`: that moves the leading zeros, which one secret in 256 has, to the end.
    pub(super) fn shared_secret(self, theirs: &[u8]) -> Result<Vec<u8>, ErrorStack> {
        let (ours, theirs) =
            (PKey::from_dh(self.0)?, PKey::from_dh(group()?.set_public_key(BigNum::from_slice(theirs)?)?)?);
        let mut deriver = Deriver::new(&ours)?;
        // The full check costs a full exponent. OpenSSL refuses the values that make the secret trivial without it.
        deriver.set_peer_ex(&theirs, false)?;
        BigNum::from_slice(&deriver.derive_to_vec()?)?.to_vec_padded(GROUP_BYTES.into())
    }
}

#[cfg(test)]
mod tests {
    use openssl::bn::BigNumContext;

    use super::*;

    const EXPONENT: [u8; EXPONENT_BYTES] = [0xa5; _];

    fn secret_with(theirs: &BigNum) -> Result<Vec<u8>, ErrorStack> {
        PrivateKey::new(&EXPONENT)?.shared_secret(&theirs.to_vec_padded(GROUP_BYTES.into())?)
    }

    #[test]
    fn a_secret_keeps_its_leading_zeros() {
        let (exponent, mut context) = (BigNum::from_slice(&EXPONENT).unwrap(), BigNumContext::new().unwrap());
        for theirs in (2..).map(|base| BigNum::from_u32(base * base).unwrap()) {
            let mut power = BigNum::new().unwrap();
            power.mod_exp(&theirs, &exponent, GROUP.prime_p(), &mut context).unwrap();
            let expected = power.to_vec_padded(GROUP_BYTES.into()).unwrap();
            assert_eq!(secret_with(&theirs).unwrap(), expected);
            if expected[0] == 0 {
                break;
            }
        }
    }

    #[test]
    fn values_that_make_the_secret_trivial_are_refused() {
        let (zero, one) = (BigNum::new().unwrap(), BigNum::from_u32(1).unwrap());
        for theirs in [GROUP.prime_p() - &one, GROUP.prime_p() + &zero, GROUP.prime_p() + &one, zero, one] {
            assert!(secret_with(&theirs).is_err(), "{theirs}");
        }
    }
}
