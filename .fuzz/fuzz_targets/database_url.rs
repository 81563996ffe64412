#![no_main]
libfuzzer_sys::fuzz_target!(|data: &[u8]| onceward::fuzz::database_url(data));
