//! The forecast in a Rust strategy. bindgen can write these declarations from lob.h, too.
//!
//!     streamer export --out lob
//!     rustc --edition 2021 quote.rs -L lob -C link-arg=-Wl,-rpath,"$PWD/lob"
//!     ./quote lob/forecaster.lob SYMBOL
use std::ffi::{c_char, c_int, c_void, CStr, CString};
use std::mem::MaybeUninit;

const PREDICTED: c_int = 0;
const QUALITY_OK: i32 = 0;
const BUY: c_int = 1;

#[repr(C)]
struct Prediction {
    symbol: *const c_char,
    ts: i64,
    seq: i64,
    bid: f64,
    ask: f64,
    horizon_ms: [i64; 8],
    expected_bps: [f32; 8],
    sigma_bps: [f32; 8],
    p_down: f32,
    p_flat: f32,
    p_up: f32,
    direction: i32,
    quality: i32,
    horizons: i32,
    model: [c_char; 32],
}

type Level = [f64; 2]; // price and size

#[link(name = "lob")]
extern "C" {
    fn lob_open(path: *const c_char) -> *mut c_void;
    fn lob_symbol(lob: *mut c_void, name: *const c_char) -> c_int;
    fn lob_trade(lob: *mut c_void, symbol: c_int, ts_ns: i64, price: f64, size: f64, side: c_int) -> c_int;
    fn lob_update(
        lob: *mut c_void,
        symbol: c_int,
        ts_ns: i64,
        bids: *const Level,
        bid_levels: c_int,
        asks: *const Level,
        ask_levels: c_int,
        out: *mut Prediction,
    ) -> c_int;
    fn lob_close(lob: *mut c_void);
    fn lob_error() -> *const c_char;
    fn lob_reason(code: c_int) -> *const c_char;
}

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let path = CString::new(std::env::args().nth(1).unwrap_or("lob/forecaster.lob".into()))?;
    let name = CString::new(std::env::args().nth(2).unwrap_or("BTC".into()))?;
    // SAFETY: one thread uses the handle until it is closed, and each side has the levels it claims.
    unsafe {
        let lob = lob_open(path.as_ptr());
        let symbol = if lob.is_null() { -1 } else { lob_symbol(lob, name.as_ptr()) };
        if symbol < 0 {
            return Err(CStr::from_ptr(lob_error()).to_string_lossy().into());
        }
        for tick in 0..12 {
            // Your feed goes here.
            let ts_ns = 1_700_000_000_000_000_000 + tick * 100_000_000;
            let bids = [[100.01, 9.0 + tick as f64], [100.00, 20.0]];
            let asks = [[100.02, 4.0], [100.03, 15.0]];
            lob_trade(lob, symbol, ts_ns, 100.02, 3.0, BUY);

            let mut out = MaybeUninit::<Prediction>::uninit();
            let code = lob_update(lob, symbol, ts_ns, bids.as_ptr(), 2, asks.as_ptr(), 2, out.as_mut_ptr());
            if code != PREDICTED {
                println!("{}", CStr::from_ptr(lob_reason(code)).to_string_lossy());
                continue;
            }
            let p = out.assume_init();
            let action = if p.quality == QUALITY_OK { "quote" } else { "wait" };
            let (ms, expected, sigma) = (p.horizon_ms[1], p.expected_bps[1], p.sigma_bps[1]);
            println!("in {ms} ms: {expected:+.4} bps, sigma {sigma:.4}, {action}");
        }
        lob_close(lob);
    }
    Ok(())
}
