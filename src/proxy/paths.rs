//! The paths of `--require-key`.

use std::str::FromStr;

use percent_encoding::percent_decode_str;

#[derive(Clone)]
pub struct PathPattern(Vec<Vec<u8>>);

impl FromStr for PathPattern {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let segments = segments(text);
        let stray_star = segments.iter().any(|s| s.contains(&b'*') && s != b"*");
        if !text.starts_with('/') || text.contains('?') || stray_star {
            return Err("it must be a path such as /orders or /orders/*/refund");
        }
        Ok(Self(segments))
    }
}

impl PathPattern {
    /// Whether the path is this one or below it, however an upstream might let it be spelt.
    pub fn covers(&self, path: &str) -> bool {
        let path = segments(path);
        path.len() >= self.0.len()
            && (self.0.iter().zip(&path)).all(|(wanted, found)| wanted == b"*" || wanted == found)
    }
}

fn segments(path: &str) -> Vec<Vec<u8>> {
    let mut segments = Vec::new();
    for segment in path.split('/') {
        let mut segment: Vec<u8> = percent_decode_str(segment).collect();
        segment.make_ascii_lowercase();
        match &segment[..] {
            b"" | b"." => {}
            b".." => drop(segments.pop()),
            _ => segments.push(segment),
        }
    }
    segments
}
