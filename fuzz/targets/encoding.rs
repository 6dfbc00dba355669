#![no_main]

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    strew_fuzz::encoding(bytes);
});
