//! Decides whether two requests are the same. The derivation is part of the storage format, and
//! `docs/storage.md` spells it out.

use std::ops::Range;

use jiter::{Jiter, Peek};
use sha2::{Digest, Sha256};

use super::{
    key::{first_half, length_prefix},
    limits::{JSON_DEPTH, JSON_NUMBER_BYTES},
};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct RequestDigest(pub [u8; 16]);

impl RequestDigest {
    /// `None` for a request that goes by its key alone.
    pub fn of(fingerprint: &str, json_payload: &str) -> Option<Self> {
        if fingerprint.is_empty() && json_payload.is_empty() {
            return None;
        }
        let mut hasher = Sha256::new();
        hasher.update(length_prefix(fingerprint.len()));
        hasher.update(fingerprint);
        let meaning = canonical(json_payload);
        hasher.update(if meaning.is_some() { "j" } else { "b" });
        hasher.update(meaning.as_deref().unwrap_or(json_payload.as_bytes()));
        Some(Self(first_half(hasher)))
    }
}

/// Equal for two texts exactly when they mean the same. `None` where the meaning is unclear.
fn canonical(text: &str) -> Option<Vec<u8>> {
    let text = text.strip_prefix('\u{feff}').unwrap_or(text);
    let mut json = Jiter::new(text.as_bytes());
    let mut out = Vec::with_capacity(text.len() + 64);
    let first = json.peek().ok()?;
    value(&mut json, first, 0, &mut out)?;
    json.finish().ok()?;
    Some(out)
}

fn value(json: &mut Jiter, peek: Peek, depth: usize, out: &mut Vec<u8>) -> Option<()> {
    match peek {
        Peek::Array | Peek::Object if depth == JSON_DEPTH => return None,
        Peek::Array => array(json, depth + 1, out)?,
        Peek::Object => object(json, depth + 1, out)?,
        Peek::String => string(json.known_str().ok()?, out),
        Peek::Null => json.known_null().ok().map(|()| out.push(b'n'))?,
        Peek::True | Peek::False => {
            out.push(if json.known_bool(peek).ok()? {
                b't'
            } else {
                b'f'
            });
        }
        _ => number(
            str::from_utf8(json.known_number_bytes(peek).ok()?).ok()?,
            out,
        )?,
    }
    Some(())
}

fn array(json: &mut Jiter, depth: usize, out: &mut Vec<u8>) -> Option<()> {
    out.push(b'[');
    let mut next = json.known_array().ok()?;
    while let Some(peek) = next {
        value(json, peek, depth, out)?;
        next = json.array_step().ok()?;
    }
    out.push(b']');
    Some(())
}

/// An object shrinks to a hash, so that sorting doesn't copy its bytes again at every level.
fn object(json: &mut Jiter, depth: usize, out: &mut Vec<u8>) -> Option<()> {
    struct Member {
        name: Range<usize>,
        end: usize,
    }
    let start = out.len();
    let mut members = Vec::new();
    let mut next = json.known_object().ok()?;
    while let Some(text) = next {
        let name_start = out.len();
        string(text, out);
        let name = name_start..out.len();
        let peek = json.peek().ok()?;
        value(json, peek, depth, out)?;
        members.push(Member {
            name,
            end: out.len(),
        });
        next = json.next_key().ok()?;
    }
    let name = |member: &Member| &out[member.name.clone()];
    members.sort_unstable_by_key(name);
    if members.windows(2).any(|two| name(&two[0]) == name(&two[1])) {
        return None;
    }
    let mut hasher = Sha256::new();
    for member in members {
        hasher.update(&out[member.name.start..member.end]);
    }
    out.truncate(start);
    out.push(b'o');
    out.extend_from_slice(&hasher.finalize());
    Some(())
}

fn string(text: &str, out: &mut Vec<u8>) {
    out.push(b's');
    out.extend_from_slice(&length_prefix(text.len()));
    out.extend_from_slice(text.as_bytes());
}

/// Writes the sign, the significant digits and the power of ten, without passing through a float.
fn number(text: &str, out: &mut Vec<u8>) -> Option<()> {
    if text.len() > JSON_NUMBER_BYTES {
        return None;
    }
    let (sign, text) = text
        .strip_prefix('-')
        .map_or((b'+', text), |rest| (b'-', rest));
    let (mantissa, exponent) = text.split_once(['e', 'E']).unwrap_or((text, "0"));
    let (whole, fraction) = mantissa.split_once('.').unwrap_or((mantissa, ""));
    let digits = || whole.bytes().chain(fraction.bytes());
    let Some(leading_zeros) = digits().position(|digit| digit != b'0') else {
        out.push(b'0');
        return Some(());
    };
    let trailing_zeros = digits().rev().position(|digit| digit != b'0')?;
    let significant = whole.len() + fraction.len() - leading_zeros - trailing_zeros;
    let shift = i64::try_from(trailing_zeros).ok()? - i64::try_from(fraction.len()).ok()?;
    let exponent = exponent.parse::<i64>().ok()?.checked_add(shift)?;
    out.push(sign);
    out.extend(digits().skip(leading_zeros).take(significant));
    out.push(b'e');
    out.extend_from_slice(&exponent.to_be_bytes());
    Some(())
}
