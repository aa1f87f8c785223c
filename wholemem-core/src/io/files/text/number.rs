//! Parses one field as a number.

/// From here on, a float64 does not hold every whole number.
const FLOAT64_EXACT_LIMIT: f64 = (1u64 << 53) as f64;
/// What people and programs write for a missing value, in lower case.
const MISSING: [&str; 8] = ["", "na", "n/a", "#n/a", "<na>", "null", "none", "\\n"];

const NOT_A_NUMBER: &str = "is no number";

/// An error is the end of a sentence that starts with the field, such as "is no number".
pub(super) type Parsed<T> = Result<T, &'static str>;

fn is_missing(text: &str) -> bool {
    // Such as #DIV/0! and #NAME?.
    let is_spreadsheet_error = text.starts_with('#') && text.ends_with(['!', '?']);
    is_spreadsheet_error || MISSING.iter().any(|word| text.eq_ignore_ascii_case(word))
}

/// Whether a field of the first line can only be the name of a column.
pub(super) fn is_name(field: &[u8]) -> bool {
    let text = String::from_utf8_lossy(field);
    let starts_like_a_word =
        text.starts_with(|first: char| first.is_alphabetic() || first == '_' || first == '#');
    starts_like_a_word && !is_missing(&text) && parse_float(field, false).is_err()
}

/// Whether a field has a comma that can only be a decimal comma. In `1,234` it may mark thousands.
pub(super) fn has_decimal_comma(field: &[u8]) -> bool {
    let Some(comma) = field.iter().position(|&byte| byte == b',') else {
        return false;
    };
    let before = &field[..comma];
    let before = before.strip_prefix(b"-").unwrap_or(before);
    let after = &field[comma + 1..];
    let may_mark_thousands =
        (1..=3).contains(&before.len()) && before[0] != b'0' && after.len() == 3;
    !may_mark_thousands && parse_float(field, true).is_ok()
}

pub(super) fn parse_float(field: &[u8], decimal_comma: bool) -> Parsed<f64> {
    let text = str::from_utf8(field).map_err(|_| NOT_A_NUMBER)?;
    if decimal_comma && text.contains('.') {
        return Err("has a point, but the file uses decimal commas");
    }
    let parsed = if decimal_comma {
        text.replace(',', ".").parse::<f64>()
    } else {
        text.parse::<f64>()
    };
    let Ok(value) = parsed else {
        return parse_bool(text).ok_or_else(|| why_not_a_number(text));
    };
    // "inf" is allowed, but "1e999" is not.
    if value.is_infinite() && field.iter().any(u8::is_ascii_digit) {
        return Err("does not fit float64");
    }
    Ok(value)
}

fn parse_bool(text: &str) -> Option<f64> {
    if text.eq_ignore_ascii_case("true") {
        Some(1.0)
    } else if text.eq_ignore_ascii_case("false") {
        Some(0.0)
    } else {
        None
    }
}

fn why_not_a_number(text: &str) -> &'static str {
    let is_number = |text: &str| text.parse::<f64>().is_ok();
    let mut words = text.split(' ').filter(|word| !word.is_empty());
    if is_missing(text) {
        "is a missing value: a table needs a number, or nan"
    } else if is_number(&text.replace(',', ".")) {
        "has a comma, which may be a decimal comma, or may separate thousands or fields"
    } else if words.all(is_number) {
        "is no number: fields are separated by commas, semicolons or tabs, not blanks"
    } else {
        NOT_A_NUMBER
    }
}

/// Parses a whole number, which may be written as `7`, `7.0` or `7e0`.
pub(super) fn parse_integer(field: &[u8], decimal_comma: bool) -> Parsed<i64> {
    // Plain digits do not go through a float, which would round large numbers.
    let text = str::from_utf8(field).unwrap_or_default();
    let decimal_mark = if decimal_comma { ',' } else { '.' };
    let digits = match text.split_once(decimal_mark) {
        Some((digits, fraction)) if fraction.bytes().all(|digit| digit == b'0') => digits,
        _ => text,
    };
    if let Ok(value) = digits.parse() {
        return Ok(value);
    }

    let value = parse_float(field, decimal_comma)?;
    if !value.is_finite() || value.fract() != 0.0 {
        return Err("is no whole number");
    }
    if value.abs() >= i64::MAX as f64 {
        return Err("does not fit int64");
    }
    if value.abs() >= FLOAT64_EXACT_LIMIT {
        return Err("may have lost digits: write a whole number of this size in full");
    }
    Ok(value as i64)
}

/// As [`parse_float`], for a file that is read as float32 because the user gave no dtype. Refuses
/// whole numbers that float32 would round, since a rounded id would pass for another id.
pub(super) fn parse_default(field: &[u8], decimal_comma: bool) -> Parsed<f64> {
    let value = parse_float(field, decimal_comma)?;
    let may_be_id = value.fract() == 0.0 && value.abs() < i64::MAX as f64;
    if may_be_id && f64::from(value as f32) != value {
        return Err(
            "would be rounded in float32: give the `dtype`, int64 for ids or float32 to round it",
        );
    }
    Ok(value)
}
