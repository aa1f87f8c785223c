//! Which format a file's name stands for, and the guards against reading another as raw rows.

use crate::Result;
use std::path::Path;
use wholemem_comm::error;

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Format {
    Npy,
    Npz,
    Safetensors,
    Parquet,
    Text { tabs: bool, gzipped: bool },
    Raw { named: bool },
}

/// Formats that we do not read: their extensions, and their name.
const OTHERS: [(&[&str], &str); 12] = [
    (&["pt", "pth", "ckpt"], "a torch checkpoint"),
    (&["pkl", "pickle", "joblib"], "a pickle"),
    (&["h5", "hdf5", "hdf", "h5ad", "nc"], "HDF5"),
    (&["arrow", "feather", "ipc"], "Arrow"),
    (&["orc"], "ORC"),
    (&["avro"], "Avro"),
    (&["json", "jsonl", "ndjson"], "JSON"),
    (&["xls", "xlsx", "ods"], "a spreadsheet"),
    (&["mat"], "MATLAB's"),
    (&["mtx"], "Matrix Market"),
    (&["tfrecord", "tfrecords"], "TFRecord"),
    (
        &["fvecs", "ivecs", "bvecs"],
        "vectors that each start with their length",
    ),
];
const ARCHIVES: [&str; 9] = ["gz", "bz2", "xz", "zst", "lz4", "zip", "tar", "tgz", "7z"];
const IF_CSV: &str = "pass format=\"csv\" if commas, semicolons or tabs part its numbers";
const IF_RAW: &str = "if it does hold raw rows, pass format=\"raw\"";

/// How files start, their name, and the `format` that reads them.
const MAGIC: [(&[u8], &str, Option<&str>); 5] = [
    (b"\x93NUMPY", "an .npy file", Some("npy")),
    (b"PAR1\x15", "a Parquet file", Some("parquet")),
    (b"PK\x03\x04", "a zip archive, such as .npz or .pt", None),
    (b"\x89HDF\r\n", "an HDF5 file", None),
    (b"ARROW1\0", "an Arrow file", None),
];

impl Format {
    /// The format of `path`, or the one that the extension `given` stands for.
    pub fn of(path: &Path, given: Option<&str>) -> Result<Self> {
        let name = path
            .file_name()
            .unwrap_or_default()
            .to_string_lossy()
            .to_lowercase();
        let read_as = given.map_or(name.clone(), |given| format!(".{}", given.to_lowercase()));
        let gzipped = name.ends_with(".gz") || read_as.ends_with(".gz");
        let last = |name: &str| {
            name.rsplit_once('.')
                .map_or(String::new(), |(_, last)| last.into())
        };
        match last(read_as.trim_end_matches(".gz")).as_str() {
            "csv" => {
                return Ok(Self::Text {
                    tabs: false,
                    gzipped,
                });
            }
            "tsv" => {
                return Ok(Self::Text {
                    tabs: true,
                    gzipped,
                });
            }
            _ => {}
        }
        let extension = last(&read_as);
        if let Some((_, other)) = OTHERS
            .iter()
            .find(|(known, _)| known.contains(&extension.as_str()))
        {
            return Err(error!(
                Unsupported,
                "its extension .{extension} stands for {other}, which is not read: \
                 convert it to .npy, Parquet or safetensors; {IF_RAW}"
            ));
        }
        match extension.as_str() {
            "npy" => Ok(Self::Npy),
            "npz" => Ok(Self::Npz),
            "safetensors" => Ok(Self::Safetensors),
            "parquet" | "pq" => Ok(Self::Parquet),
            packed if ARCHIVES.contains(&packed) => Err(error!(
                Unsupported,
                "its extension .{packed} stands for a packed file: unpack it; only CSV and TSV are read gzipped"
            )),
            "txt" => Err(error!(
                Unsupported,
                "its extension .txt stands for text: {IF_CSV}; {IF_RAW}"
            )),
            // Part files, ours and WholeGraph's, are raw rows by their name.
            _ => Ok(Self::Raw {
                named: given.is_some() || (name.contains("_part_") && extension.is_empty()),
            }),
        }
    }
}

/// Says what a file that begins with `start` is, if that is known, and how to read it if we can.
pub(super) fn recognize(start: &[u8]) -> Option<String> {
    let (_, name, format) = MAGIC.iter().find(|(magic, ..)| start.starts_with(magic))?;
    let advice = format
        .map(|format| format!(": pass format={format:?}"))
        .unwrap_or_default();
    Some(format!("it starts like {name}{advice}"))
}

/// Refuses a file that begins with `start`, and is not what raw rows would be. `named` says that the
/// user has asked for those, so only a sure sign counts.
pub(super) fn check_raw(start: &[u8], named: bool) -> Result<()> {
    let objection = match recognize(start) {
        Some(known) => known,
        None if named => return Ok(()),
        None if start.starts_with(b"\x1f\x8b\x08") => {
            format!("it starts like a gzip file: unpack it; {IF_RAW}")
        }
        None if is_numeric_text(start) => format!("it holds numbers as text: {IF_CSV}; {IF_RAW}"),
        None => return Ok(()),
    };
    Err(error!(
        InvalidInput,
        "it is not read as raw rows, since {objection}"
    ))
}

/// Whether `start` is text, a third of it digits beside its blanks. The exponents of binary floats are no text.
fn is_numeric_text(start: &[u8]) -> bool {
    let text = start.utf8_chunks().next().map_or("", |chunk| chunk.valid());
    // The last character may be cut.
    let whole = text.len() + 3 >= start.len();
    let printable = text
        .chars()
        .all(|c| !c.is_control() || c.is_ascii_whitespace());
    let digits = text.chars().filter(char::is_ascii_digit).count();
    let marks = text.chars().filter(|c| !c.is_whitespace()).count();
    whole
        && printable
        && text.contains([',', ';', ' ', '\t', '\n'])
        && digits > 0
        && 3 * digits >= marks
}
