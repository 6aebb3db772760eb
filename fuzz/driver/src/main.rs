//! Fuzzes the target that `VARVE_FUZZ_TARGET` names, after putting its seeds in `VARVE_FUZZ_CORPUS` if that is set.

#![no_main]

use std::{env, fs, path::Path, sync::LazyLock};

use varve_fuzz::{TARGETS, Target};

static TARGET: LazyLock<&Target> = LazyLock::new(|| {
    let name = env::var("VARVE_FUZZ_TARGET").expect("VARVE_FUZZ_TARGET is set");
    TARGETS.iter().find(|target| target.name == name).expect("VARVE_FUZZ_TARGET names a target")
});

fn write_seeds() {
    let Some(corpus) = env::var_os("VARVE_FUZZ_CORPUS") else { return };
    for (number, seed) in (TARGET.seeds)().iter().enumerate() {
        fs::write(Path::new(&corpus).join(format!("seed-{number}")), seed).expect("the corpus is writable");
    }
}

libfuzzer_sys::fuzz_target!(init: write_seeds(), |input: &[u8]| {
    (TARGET.run)(input);
});
