//! From what the user gives to a list of files: globs, and folders of Parquet parts.

use super::at;
use super::format::Format;
use super::numbered::{self, Globs};
use super::replace::is_partial;
use crate::{ErrorKind, Result};
use glob::{MatchOptions, Pattern};
use std::path::{Path, PathBuf};
use wholemem_comm::{Context, ensure, error};

/// What Spark and Dask leave beside the parts of a data set.
const MARKERS: [&str; 3] = ["_SUCCESS", "_metadata", "_common_metadata"];

/// A file, and whether it lies in a folder of Parquet parts.
pub(super) struct Found {
    pub path: PathBuf,
    pub in_dataset: bool,
}

/// The files of `paths`, in order.
pub(super) fn expand(paths: &[PathBuf], format: Option<&str>) -> Result<Vec<Found>> {
    let mut found = Vec::new();
    let mut globs = Globs::default();
    for path in paths {
        for path in matches(path, &mut globs)? {
            if path.is_dir() {
                let parts = dataset(&path, format)?;
                globs.add(&parts[0], &pattern_of("*")?);
                found.extend(parts.into_iter().map(|path| Found {
                    path,
                    in_dataset: true,
                }));
            } else {
                found.push(Found {
                    path,
                    in_dataset: false,
                });
            }
        }
    }
    numbered::check(found.iter().map(|found| found.path.as_path()), &globs)?;
    Ok(found)
}

fn name_of(path: &Path) -> String {
    path.file_name()
        .unwrap_or_default()
        .to_string_lossy()
        .into()
}

fn pattern_of(names: &str) -> Result<Pattern> {
    Pattern::new(names).context(ErrorKind::InvalidInput, names)
}

fn sort_naturally(paths: &mut [PathBuf]) {
    paths.sort_by(|a, b| natord::compare(&a.to_string_lossy(), &b.to_string_lossy()));
}

/// `path` itself, unless it is a glob. Its pattern of file names is then added to `globs`.
fn matches(path: &Path, globs: &mut Globs) -> Result<Vec<PathBuf>> {
    let Some(given) = path
        .to_str()
        .filter(|text| text.contains(['*', '?', '[']) && !path.exists())
    else {
        return Ok(vec![path.into()]);
    };
    let options = MatchOptions {
        require_literal_leading_dot: true,
        ..MatchOptions::new()
    };
    let matches_any = |pattern: &String| {
        glob::glob_with(pattern, options).is_ok_and(|mut all| all.next().is_some())
    };
    // Real names have brackets too, so each component is first tried as it is written.
    let mut pattern = String::new();
    for component in given.split_inclusive('/') {
        let plain_brackets: String = component
            .chars()
            .map(|c| {
                if c == '[' || c == ']' {
                    format!("[{c}]")
                } else {
                    c.into()
                }
            })
            .collect();
        let literal = [Pattern::escape(component), plain_brackets]
            .map(|escaped| format!("{pattern}{escaped}"));
        pattern = literal
            .into_iter()
            .find(matches_any)
            .unwrap_or(pattern + component);
    }
    let all = glob::glob_with(&pattern, options).context(ErrorKind::InvalidInput, given)?;
    let mut paths = all
        .collect::<Result<Vec<_>, _>>()
        .context(ErrorKind::Io, given)?;
    paths.retain(|path| !is_partial(&name_of(path)) && !MARKERS.contains(&name_of(path).as_str()));
    ensure!(!paths.is_empty(), Io, "{given}: no file matches");
    sort_naturally(&mut paths);
    numbered::check_unmixed(&paths)?;
    let names = pattern_of(&name_of(Path::new(&pattern)))?;
    paths.iter().for_each(|path| globs.add(path, &names));
    Ok(paths)
}

/// The parts in a folder that stands for one Parquet file.
fn dataset(folder: &Path, format: Option<&str>) -> Result<Vec<PathBuf>> {
    let shown = folder.display();
    let is_checkpoint = folder.join(crate::io::checkpoint::MANIFEST).exists();
    ensure!(
        !is_checkpoint,
        InvalidInput,
        "{shown} is a checkpoint: load it as one, in Python with Table.load"
    );
    let unfinished = folder.join("_temporary").exists();
    ensure!(
        !unfinished,
        Io,
        "{shown} holds _temporary, so the job that writes it has not finished"
    );
    let entries = at(
        folder,
        folder
            .read_dir()
            .and_then(Iterator::collect::<std::io::Result<Vec<_>>>),
    )?;
    let mut parts: Vec<PathBuf> = entries.iter().map(|entry| entry.path()).collect();
    parts.retain(|path| !name_of(path).starts_with(['.', '_']));
    sort_naturally(&mut parts);
    let is_parquet =
        |path: &Path| Format::of(path, format).is_ok_and(|format| format == Format::Parquet);
    ensure!(
        is_parquet(folder) || (!parts.is_empty() && parts.iter().all(|part| is_parquet(part))),
        InvalidInput,
        "{shown} is a folder, and not one of Parquet parts: give a file, or a glob of files"
    );
    if let Some(inner) = parts.iter().find(|part| part.is_dir()) {
        return Err(error!(
            InvalidInput,
            "{shown} holds the folder {}, as a partitioned data set does, whose rows are no longer in their \
             order: sort them by id and write them without partitions",
            name_of(inner)
        ));
    }
    ensure!(!parts.is_empty(), Io, "{shown} holds no Parquet part");
    numbered::check_unmixed(&parts)?;
    numbered::check_dask(&parts)?;
    Ok(parts)
}
