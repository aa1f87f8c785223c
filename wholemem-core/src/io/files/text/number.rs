//! One field as a number. An error is the end of a sentence about the field.

/// Beyond this, a float64 no longer holds every whole number.
const EXACT_UP_TO: f64 = (1u64 << 53) as f64;
/// What people and spreadsheets write for a missing value. So does any `#...!` or `#...?`.
const MISSING: [&str; 8] = ["", "na", "n/a", "#n/a", "<na>", "null", "none", "\\n"];

pub(super) type Parsed<T> = Result<T, &'static str>;

fn is_missing(text: &str) -> bool {
    MISSING.iter().any(|word| text.eq_ignore_ascii_case(word))
        || (text.starts_with('#') && text.ends_with(['!', '?']))
}

/// Whether a field of the first line can only be the name of a column.
pub(super) fn is_name(field: &[u8]) -> bool {
    let text = String::from_utf8_lossy(field);
    let starts_as_a_word =
        text.starts_with(|first: char| first.is_alphabetic() || "_#".contains(first));
    starts_as_a_word && !is_missing(&text) && float(field, false).is_err()
}

/// Whether a field's comma can only be a decimal one. In `1,234` it may part thousands.
pub(super) fn has_decimal_comma(field: &[u8]) -> bool {
    let Some(comma) = field.iter().position(|&byte| byte == b',') else {
        return false;
    };
    let whole = field[..comma].strip_prefix(b"-").unwrap_or(&field[..comma]);
    let thousands = (1..=3).contains(&whole.len()) && whole[0] != b'0' && field.len() - comma == 4;
    !thousands && float(field, true).is_ok()
}

pub(super) fn float(field: &[u8], decimal_comma: bool) -> Parsed<f64> {
    let text = str::from_utf8(field).map_err(|_| "is no number")?;
    if decimal_comma && text.contains('.') {
        return Err("has a point, in a file with decimal commas");
    }
    let parsed = if decimal_comma {
        text.replace(',', ".").parse()
    } else {
        text.parse::<f64>()
    };
    match parsed {
        Ok(value) if value.is_infinite() && field.iter().any(u8::is_ascii_digit) => {
            Err("is beyond float64")
        }
        Ok(value) => Ok(value),
        Err(_) if text.eq_ignore_ascii_case("true") => Ok(1.0),
        Err(_) if text.eq_ignore_ascii_case("false") => Ok(0.0),
        Err(_) if is_missing(text) => Err("is a missing value: a table needs a number, or nan"),
        Err(_) if text.replace(',', ".").parse::<f64>().is_ok() => {
            Err("has a comma that may be a decimal one, or part thousands or fields")
        }
        Err(_)
            if text
                .split(' ')
                .all(|word| word.is_empty() || word.parse::<f64>().is_ok()) =>
        {
            Err("is no number: commas, semicolons or tabs part the fields, not blanks")
        }
        Err(_) => Err("is no number"),
    }
}

/// A whole number, which may be written as `7`, `7.0` or `7e0`.
pub(super) fn whole(field: &[u8], decimal_comma: bool) -> Parsed<i64> {
    let text = str::from_utf8(field).unwrap_or_default();
    let digits = match text.split_once(if decimal_comma { ',' } else { '.' }) {
        Some((digits, zeros)) if zeros.bytes().all(|digit| digit == b'0') => digits,
        _ => text,
    };
    if let Ok(value) = digits.parse() {
        return Ok(value);
    }
    match float(field, decimal_comma)? {
        value if !value.is_finite() || value.fract() != 0.0 => Err("is no whole number"),
        value if value.abs() >= i64::MAX as f64 => Err("does not fit int64"),
        value if value.abs() >= EXACT_UP_TO => {
            Err("may have lost digits: write so large a whole number in full")
        }
        value => Ok(value as i64),
    }
}

/// As [`float`], for a file whose dtype nobody has given. A rounded id would pass for another.
pub(super) fn float32(field: &[u8], decimal_comma: bool) -> Parsed<f64> {
    let value = float(field, decimal_comma)?;
    let rounded_whole =
        value.fract() == 0.0 && value.abs() < i64::MAX as f64 && value as f32 as f64 != value;
    if rounded_whole {
        Err("would be rounded in float32: give the `dtype`, int64 for ids or float32 to round it")
    } else {
        Ok(value)
    }
}
