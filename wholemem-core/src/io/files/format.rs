//! Tells a file's format from its name, and keeps other formats from being read as raw rows.

use crate::Result;
use std::path::Path;
use wholemem_comm::error;

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Format {
    Npy,
    Npz,
    Safetensors,
    Parquet,
    Text(TextFormat),
    Raw {
        /// Whether the user or the file's name asks for raw rows. If not, they are only a guess.
        explicit: bool,
    },
}

#[derive(Clone, Copy, PartialEq)]
pub(super) struct TextFormat {
    /// True for TSV. The delimiter of a CSV file is found from its content.
    pub tabs: bool,
    pub gzipped: bool,
}

const ARCHIVE_EXTENSIONS: [&str; 9] = ["gz", "bz2", "xz", "zst", "lz4", "zip", "tar", "tgz", "7z"];
const GZIP_MAGIC: &[u8] = b"\x1f\x8b\x08";
pub(super) const NPY_MAGIC: &[u8] = b"\x93NUMPY";

const CSV_ADVICE: &str = "if commas, semicolons or tabs separate its numbers, pass format=\"csv\"";
const RAW_ADVICE: &str = "if it does hold raw rows, pass format=\"raw\"";

impl Format {
    /// The format of `path`. If an extension is `given`, it replaces the file's own.
    pub fn of(path: &Path, given: Option<&str>) -> Result<Self> {
        let file_name = path.file_name().unwrap_or_default();
        let real_name = file_name.to_string_lossy().to_lowercase();
        let name = match given {
            Some(extension) => format!(".{}", extension.to_lowercase()),
            None => real_name.clone(),
        };

        let unzipped_extension = extension_of(name.trim_end_matches(".gz"));
        if matches!(unzipped_extension, "csv" | "tsv") {
            return Ok(Self::Text(TextFormat {
                tabs: unzipped_extension == "tsv",
                gzipped: real_name.ends_with(".gz") || name.ends_with(".gz"),
            }));
        }

        match extension_of(&name) {
            "npy" => Ok(Self::Npy),
            "npz" => Ok(Self::Npz),
            "safetensors" => Ok(Self::Safetensors),
            "parquet" | "pq" => Ok(Self::Parquet),
            extension => {
                check_raw_extension(extension)?;
                // Part files, ours and WholeGraph's, always hold raw rows.
                let is_part_file = real_name.contains("_part_") && extension.is_empty();
                Ok(Self::Raw {
                    explicit: given.is_some() || is_part_file,
                })
            }
        }
    }
}

/// Whether `path` has one of the extensions that only edge lists are read as text under.
pub(super) fn is_text_of_edges(path: &Path) -> bool {
    let name = path.to_string_lossy().to_lowercase();
    let extension = extension_of(name.trim_end_matches(".gz"));
    matches!(extension, "txt" | "edges" | "edgelist" | "el")
}

/// What follows the last dot of `name`, or "" if it has no dot.
fn extension_of(name: &str) -> &str {
    match name.rsplit_once('.') {
        Some((_, extension)) => extension,
        None => "",
    }
}

/// Refuses the extensions of well-known formats that we do not read.
fn check_raw_extension(extension: &str) -> Result<()> {
    let meaning = if let Some(format) = unsupported_format(extension) {
        format!(
            "{format}, which is not supported: convert it to .npy, Parquet or safetensors; \
             {RAW_ADVICE}"
        )
    } else if ARCHIVE_EXTENSIONS.contains(&extension) {
        "a compressed file or an archive: unpack it; only CSV and TSV can be read gzipped".into()
    } else if extension == "txt" {
        format!("text: {CSV_ADVICE}; {RAW_ADVICE}")
    } else {
        return Ok(());
    };
    Err(error!(
        Unsupported,
        "its extension .{extension} means {meaning}"
    ))
}

fn unsupported_format(extension: &str) -> Option<&'static str> {
    let format = match extension {
        "pt" | "pth" | "ckpt" => "a torch checkpoint",
        "pkl" | "pickle" | "joblib" => "a pickle",
        "h5" | "hdf5" | "hdf" | "h5ad" | "nc" => "HDF5",
        "arrow" | "feather" | "ipc" => "Arrow",
        "orc" => "ORC",
        "avro" => "Avro",
        "json" | "jsonl" | "ndjson" => "JSON",
        "xls" | "xlsx" | "ods" => "a spreadsheet",
        "mat" => "a MATLAB file",
        "mtx" => "Matrix Market",
        "tfrecord" | "tfrecords" => "TFRecord",
        "fvecs" | "ivecs" | "bvecs" => "a file of vectors that each start with their length",
        _ => return None,
    };
    Some(format)
}

/// If a file's first bytes are a known magic number, names the format, and how to read it.
pub(super) fn describe_magic(start: &[u8]) -> Option<&'static str> {
    if start.starts_with(NPY_MAGIC) {
        Some("it starts like an .npy file: pass format=\"npy\"")
    } else if start.starts_with(b"PAR1\x15") {
        Some("it starts like a Parquet file: pass format=\"parquet\"")
    } else if start.starts_with(b"PK\x03\x04") {
        Some("it starts like a zip archive, such as .npz or .pt")
    } else if start.starts_with(b"\x89HDF\r\n") {
        Some("it starts like an HDF5 file")
    } else if start.starts_with(b"ARROW1\0") {
        Some("it starts like an Arrow file")
    } else {
        None
    }
}

/// Refuses a file whose first bytes do not look like raw rows. If raw rows were asked for
/// explicitly, only a sure sign of another format counts.
pub(super) fn check_raw(start: &[u8], explicit: bool) -> Result<()> {
    let reason = if let Some(description) = describe_magic(start) {
        description.to_owned()
    } else if !explicit && start.starts_with(GZIP_MAGIC) {
        format!("it starts like a gzip file: unpack it; {RAW_ADVICE}")
    } else if !explicit && is_numeric_text(start) {
        format!("it holds numbers as text: {CSV_ADVICE}; {RAW_ADVICE}")
    } else {
        return Ok(());
    };
    Err(error!(
        InvalidInput,
        "it is not read as raw rows, since {reason}"
    ))
}

/// Whether `start` is printable text, in which at least a third of the visible characters are
/// digits. Binary floats do not pass for that, because their exponents are not printable.
fn is_numeric_text(start: &[u8]) -> bool {
    let Some(first_chunk) = start.utf8_chunks().next() else {
        return false;
    };
    let text = first_chunk.valid();
    // The sample may end up to three bytes into a character.
    let is_utf8 = text.len() + 3 >= start.len();
    let is_printable = text
        .chars()
        .all(|c| !c.is_control() || c.is_ascii_whitespace());
    let has_separator = text.contains([',', ';', ' ', '\t', '\n']);
    let digits = text.chars().filter(char::is_ascii_digit).count();
    let visible = text.chars().filter(|c| !c.is_whitespace()).count();
    is_utf8 && is_printable && has_separator && digits > 0 && 3 * digits >= visible
}
