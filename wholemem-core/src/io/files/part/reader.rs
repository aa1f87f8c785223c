//! Reads a part's rows with the reader of its format.

use super::{Body, Part};
use crate::Result;
use crate::backend::Output;
use crate::io::files::npz::Inflater;
#[cfg(feature = "parquet")]
use crate::io::files::parquet::ParquetReader;
use crate::io::files::plain::Plain;
use crate::io::files::text::TextReader;
use std::fs::File;
use std::ops::Range;
use std::sync::Arc;

/// Reads a part's rows in ascending order.
pub(in crate::io::files) struct PartReader<'a> {
    part: &'a Part,
    file: Arc<File>,
    reader: FormatReader<'a>,
}

enum FormatReader<'a> {
    Plain(&'a Plain),
    Deflated(&'a Plain, Inflater),
    Text(TextReader<'a>),
    #[cfg(feature = "parquet")]
    Parquet(ParquetReader),
}

impl<'a> FormatReader<'a> {
    fn new(part: &'a Part, file: &Arc<File>) -> Result<Self> {
        match &part.header.body {
            Body::Plain(plain) => match &plain.member {
                Some(member) if member.deflated => {
                    let inflater = Inflater::new(file, member, plain.by_column)?;
                    Ok(Self::Deflated(plain, inflater))
                }
                _ => Ok(Self::Plain(plain)),
            },
            Body::Text(text) => Ok(Self::Text(text.reader(file)?)),
            #[cfg(feature = "parquet")]
            Body::Parquet(parquet) => Ok(Self::Parquet(parquet.reader(file, part.source.len())?)),
        }
    }
}

impl<'a> PartReader<'a> {
    pub(super) fn new(part: &'a Part) -> Result<Self> {
        let file = part.source.file()?;
        let reader = part.checked(&file, || FormatReader::new(part, &file))?;
        Ok(Self { part, file, reader })
    }

    /// In a format that cannot seek, skips some of the rows before `row`. Returns false once there
    /// is nothing left to skip.
    pub fn approach(&mut self, row: u64) -> Result<bool> {
        let part = self.part;
        part.checked(&self.file, || match &mut self.reader {
            FormatReader::Deflated(plain, inflater) => {
                inflater.approach(plain.position(row, part.dim()))
            }
            FormatReader::Text(reader) => reader.approach(row),
            _ => Ok(false),
        })
    }

    /// Reads the ascending `runs` of rows into `out`, back to back. `out` has the part's dtype.
    pub fn read(&mut self, runs: &[Range<u64>], out: Output) -> Result<()> {
        let part = self.part;
        let file = &self.file;
        let reader = &mut self.reader;
        part.checked(file, || {
            out.bytes.on_host().write(|out| match reader {
                FormatReader::Plain(plain) => plain.read(file, part, runs, out),
                FormatReader::Deflated(plain, inflater) => {
                    plain.read_deflated(inflater, part, runs, out)
                }
                FormatReader::Text(reader) => reader.read(runs, part.dtype(), out),
                #[cfg(feature = "parquet")]
                FormatReader::Parquet(reader) => reader.read(part, runs, out),
            })
        })
    }
}
