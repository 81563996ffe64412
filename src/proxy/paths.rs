//! The paths of `--require-key`.

use std::str::FromStr;

use percent_encoding::percent_decode_str;

type Step = for<'a> fn(&[&'a [u8]]) -> Vec<&'a [u8]>;

/// What upstreams do to a path's segments before routing. Each may take any of these steps.
const STEPS: [Step; 7] = [
    without_parameters,
    |path| split_at(path, b'/'),
    |path| split_at(path, b'\\'),
    without_parameters,
    |path| without(path, b""),
    |path| without(path, b"."),
    resolve_parents,
];

#[derive(Clone)]
pub struct PathPattern(Vec<Vec<u8>>);

impl FromStr for PathPattern {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let decoded = segments(text);
        let segments = (STEPS.iter()).fold(borrowed(&decoded), |path, step| step(&path));
        let stray_star = segments.iter().any(|s| s.contains(&b'*') && s != b"*");
        if !text.starts_with('/') || text.contains('?') || stray_star {
            return Err("it must be a path such as /orders or /orders/*/refund");
        }
        Ok(Self(segments.into_iter().map(Vec::from).collect()))
    }
}

impl PathPattern {
    /// Whether the path is this one or below it, however an upstream might read it.
    pub fn covers(&self, path: &str) -> bool {
        self.covers_after_any(&STEPS, &borrowed(&segments(path)))
    }

    fn covers_after_any(&self, steps: &[Step], path: &[&[u8]]) -> bool {
        let Some((step, rest)) = steps.split_first() else {
            return self.starts(path);
        };
        let changed = step(path);
        self.covers_after_any(rest, path)
            || (changed != path && self.covers_after_any(rest, &changed))
    }

    /// The last segment may have a format's suffix, such as `.json`.
    fn starts(&self, path: &[&[u8]]) -> bool {
        path.len() >= self.0.len()
            && (self.0.iter().zip(path).enumerate()).all(|(index, (wanted, found))| {
                match found.strip_prefix(&wanted[..]) {
                    Some([]) => true,
                    Some([b'.', ..]) if index + 1 == self.0.len() => true,
                    _ => wanted == b"*",
                }
            })
    }
}

fn segments(path: &str) -> Vec<Vec<u8>> {
    let decoded = |segment| percent_decode_str(segment).map(|byte| byte.to_ascii_lowercase());
    (path.trim_end_matches('/').split('/').skip(1))
        .map(|segment| decoded(segment).collect())
        .collect()
}

fn borrowed(path: &[Vec<u8>]) -> Vec<&[u8]> {
    path.iter().map(Vec::as_slice).collect()
}

fn split_at<'a>(path: &[&'a [u8]], separator: u8) -> Vec<&'a [u8]> {
    (path.iter())
        .flat_map(|segment| segment.split(move |&byte| byte == separator))
        .collect()
}

fn without<'a>(path: &[&'a [u8]], unwanted: &[u8]) -> Vec<&'a [u8]> {
    path.iter().copied().filter(|&s| s != unwanted).collect()
}

fn without_parameters<'a>(path: &[&'a [u8]]) -> Vec<&'a [u8]> {
    (path.iter())
        .filter_map(|segment| segment.split(|&byte| byte == b';').next())
        .collect()
}

fn resolve_parents<'a>(path: &[&'a [u8]]) -> Vec<&'a [u8]> {
    let mut resolved = Vec::new();
    for &segment in path {
        match segment {
            b".." => drop(resolved.pop()),
            _ => resolved.push(segment),
        }
    }
    resolved
}
