//! The key hash and the request digest. Both are part of the storage format.

use onceward::domain::{Key, KeyHash, RequestDigest};
use proptest::{prelude::*, test_runner::RngSeed};
use serde_json::Value;

fn digest(json: &str) -> RequestDigest {
    RequestDigest::of("", json).unwrap()
}

fn hash([tenant, operation, key]: [&str; 3]) -> KeyHash {
    Key::new("shop".into(), tenant.into(), operation.into(), key.into())
        .unwrap()
        .hash
}

/// These values were worked out from `docs/storage.md` by a separate program. If one changes,
/// stored keys are orphaned.
#[test]
fn the_derivations_are_pinned() {
    assert_eq!(
        hex::encode(hash(["ann", "orders.create", "k-é"]).0),
        "f9f9fd4286404f1b28a8ee93b50ab0e1"
    );
    for (fingerprint, json, expected) in [
        ("POST /orders", "", "d4832eede74f01bd474202ffe633944c"),
        (
            "",
            r#"{"b":[1.50,-2e3,0,"é",null,true,false],"aa":{}}"#,
            "c8c8106ae240982dbfbda7e05eeb7982",
        ),
        ("f", r#"{"a":1,"a":1}"#, "155b4bd1c82b40b03d58094583383f5d"),
    ] {
        assert_eq!(
            hex::encode(RequestDigest::of(fingerprint, json).unwrap().0),
            expected
        );
    }
    assert_eq!(RequestDigest::of("", ""), None);
}

#[test]
fn each_row_means_one_thing_and_no_two_rows_the_same() {
    let nested =
        |depth: usize, gap: &str| format!("{}{gap}{}", "[".repeat(depth), "]".repeat(depth));
    let long = "7".repeat(4094);
    let rows: &[&[&str]] = &[
        &[
            "10",
            "10.0",
            "1e1",
            "1E+1",
            "0.1e2",
            "100e-1",
            " 10\r\n",
            "\u{feff}10",
        ],
        &["0", "-0", "0.0", "0e99", "-0.000E-5"],
        &["-10"],
        &["\"10\""],
        &["1"],
        &["[10]"],
        &["9007199254740992"],
        &["9007199254740993"],
        &["0.1"],
        &["0.10000000000000000001"],
        &["1e400", "10e399"],
        &["1e401"],
        &["1e9223372036854775807"],
        &["10e9223372036854775807"],
        &[&long, &format!("{long}.0")],
        &[r#""é/😀""#, r#""\u00e9\/\ud83d\ude00""#],
        &["\"e\u{301}/😀\""],
        &["[1,2]"],
        &["[2,1]"],
        &["[[1],2]"],
        &["[[1,2]]"],
        &[r#"["a","b"]"#],
        &[r#"["ab"]"#],
        &["{}", "{ }"],
        &["[]"],
        &["null"],
        &[r#"{"a":null}"#],
        &[r#"{"a":2}"#],
        &[&nested(128, ""), &nested(128, " ")],
        // From here on they are compared as bytes.
        &[&format!("{long}.00")],
        &[&nested(129, "")],
        &[&nested(129, " ")],
        &[&nested(100_000, "")],
        &[r#"{"a":1,"a":2}"#],
        &[r#"{"a":1, "a":2}"#],
        &[r#"{"a":1,"\u0061":2}"#],
        &[r#""\ud800""#],
        &[r#""\ud801""#],
        &["010"],
        &["10."],
        &["NaN"],
        &["10 10"],
        &["[10,]"],
        &["n"],
        &[" "],
    ];
    let mut seen = std::collections::HashMap::new();
    for row in rows {
        for text in *row {
            assert_eq!(digest(text), digest(row[0]), "{text:.40}");
        }
        let earlier = seen.insert(digest(row[0]).0, row[0]);
        assert!(earlier.is_none(), "{:.40} equals {earlier:.40?}", row[0]);
    }
    assert_ne!(RequestDigest::of("a", "b"), RequestDigest::of("ab", ""));
}

/// Drawn from few values, so that two are often equal or nearly so.
fn json() -> impl Strategy<Value = Value> {
    let leaf = prop_oneof![
        Just(Value::Null),
        any::<bool>().prop_map(Value::from),
        prop_oneof![-1..2_i64, Just(10), any::<i64>()].prop_map(Value::from),
        "[a\"\\\\\n😀]{0,2}".prop_map(Value::from),
    ];
    leaf.prop_recursive(4, 24, 3, |inner| {
        prop_oneof![
            prop::collection::vec(inner.clone(), 0..3).prop_map(Value::from),
            prop::collection::btree_map("[ab😀]{0,2}", inner, 0..4)
                .prop_map(|m| m.into_iter().collect()),
        ]
    })
}

/// One of the many ways to write the value.
fn spell(value: &Value, random: &mut fastrand::Rng) -> String {
    let text = match value {
        Value::Number(number) if *value != 0 => {
            let zeros = random.usize(..3);
            format!("{number}{}.0e-{zeros}", "0".repeat(zeros))
        }
        Value::String(text) if random.bool() => {
            let escapes = text.encode_utf16().map(|unit| format!("\\u{unit:04X}"));
            format!("\"{}\"", escapes.collect::<String>())
        }
        Value::Array(items) => {
            format!(
                "[{}]",
                items
                    .iter()
                    .map(|item| spell(item, random))
                    .collect::<Vec<_>>()
                    .join(",")
            )
        }
        Value::Object(members) => {
            let member = |(name, value): (&String, &Value)| {
                format!(
                    "{}:{}",
                    spell(&name.as_str().into(), random),
                    spell(value, random)
                )
            };
            let mut members: Vec<_> = members.iter().map(member).collect();
            random.shuffle(&mut members);
            format!("{{{}}}", members.join(","))
        }
        plain => plain.to_string(),
    };
    text + random.choice(["", " ", "\r\n\t"]).unwrap()
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 1000, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..ProptestConfig::default() })]

    #[test]
    fn spelling_does_not_count(value in json(), seed: u64) {
        let respelled = spell(&value, &mut fastrand::Rng::with_seed(seed));
        prop_assert_eq!(digest(&respelled), digest(&value.to_string()));
    }

    #[test]
    fn digests_are_equal_exactly_when_values_are(a in json(), b in json()) {
        prop_assert_eq!(digest(&a.to_string()) == digest(&b.to_string()), a == b);
    }

    #[test]
    fn moving_a_boundary_makes_another_key(text in "[aA ]{6}", a in (0..3_usize, 3..6_usize), b in (0..3_usize, 3..6_usize)) {
        let cut = |(first, second): (usize, usize)| hash([&text[..first], &text[first..second], &text[second..]]);
        prop_assert_eq!(cut(a) == cut(b), a == b);
    }
}
