//! Expands the paths that the user gives into files: globs, and folders of Parquet parts.

use super::at;
use super::format::Format;
use super::numbered::{self, Globs};
use super::replace::is_partial;
use crate::io::checkpoint::MANIFEST;
use crate::{ErrorKind, Result};
use glob::{MatchOptions, Pattern};
use std::path::{Path, PathBuf};
use wholemem_comm::{Context, ensure, error};

/// The files that Spark and Dask leave beside the parts of a data set.
const MARKERS: [&str; 3] = ["_SUCCESS", "_metadata", "_common_metadata"];

/// As in a shell, a wildcard does not match a hidden file.
const GLOB_OPTIONS: MatchOptions = MatchOptions {
    case_sensitive: true,
    require_literal_separator: false,
    require_literal_leading_dot: true,
};

/// A file to read.
pub(super) struct Found {
    pub path: PathBuf,
    /// Whether it was found in a folder of Parquet parts.
    pub in_dataset: bool,
}

/// The files that `paths` name, in order.
pub(super) fn expand(paths: &[PathBuf], format: Option<&str>) -> Result<Vec<Found>> {
    let mut globs = Globs::default();
    let mut found = Vec::new();
    for given in paths {
        for path in expand_glob(given, &mut globs)? {
            if !path.is_dir() {
                found.push(Found {
                    path,
                    in_dataset: false,
                });
                continue;
            }
            let parts = dataset_parts(&path, format)?;
            globs.add(&parts[0], &parse_pattern("*")?);
            found.extend(parts.into_iter().map(|path| Found {
                path,
                in_dataset: true,
            }));
        }
    }
    numbered::check(found.iter().map(|file| file.path.as_path()), &globs)?;
    Ok(found)
}

fn file_name(path: &Path) -> String {
    let name = path.file_name().unwrap_or_default();
    name.to_string_lossy().into_owned()
}

fn parse_pattern(pattern: &str) -> Result<Pattern> {
    Pattern::new(pattern).context(ErrorKind::InvalidInput, pattern)
}

/// Sorts so that `part_10` follows `part_9`.
fn sort_naturally(paths: &mut [PathBuf]) {
    paths.sort_by(|a, b| natord::compare(&a.to_string_lossy(), &b.to_string_lossy()));
}

/// The matches of `path` if it is a glob, and otherwise `path` itself. Notes a glob in `globs`.
fn expand_glob(path: &Path, globs: &mut Globs) -> Result<Vec<PathBuf>> {
    let given = path.to_str().unwrap_or_default();
    let is_glob = given.contains(['*', '?', '[']) && !path.exists();
    if !is_glob {
        return Ok(vec![path.to_owned()]);
    }

    let pattern = escape_real_names(given);
    let entries =
        glob::glob_with(&pattern, GLOB_OPTIONS).context(ErrorKind::InvalidInput, given)?;
    let mut matches = Vec::new();
    for entry in entries {
        let path = entry.context(ErrorKind::Io, given)?;
        let name = file_name(&path);
        if !is_partial(&name) && !MARKERS.contains(&name.as_str()) {
            matches.push(path);
        }
    }
    ensure!(!matches.is_empty(), Io, "{given}: no file matches");
    sort_naturally(&mut matches);
    numbered::check_unmixed(&matches)?;

    let name_pattern = parse_pattern(&file_name(Path::new(&pattern)))?;
    for path in &matches {
        globs.add(path, &name_pattern);
    }
    Ok(matches)
}

/// Real names can hold brackets and wildcards too. So each component of a glob is tried as a plain
/// name first, then with plain brackets, and only then as a pattern.
fn escape_real_names(glob: &str) -> String {
    let mut pattern = String::new();
    for component in glob.split_inclusive('/') {
        let all_escaped = format!("{pattern}{}", Pattern::escape(component));
        let brackets_escaped = format!("{pattern}{}", escape_brackets(component));
        if matches_anything(&all_escaped) {
            pattern = all_escaped;
        } else if matches_anything(&brackets_escaped) {
            pattern = brackets_escaped;
        } else {
            pattern.push_str(component);
        }
    }
    pattern
}

fn escape_brackets(component: &str) -> String {
    let mut escaped = String::new();
    for character in component.chars() {
        match character {
            '[' => escaped.push_str("[[]"),
            ']' => escaped.push_str("[]]"),
            other => escaped.push(other),
        }
    }
    escaped
}

fn matches_anything(pattern: &str) -> bool {
    match glob::glob_with(pattern, GLOB_OPTIONS) {
        Ok(mut matches) => matches.next().is_some(),
        Err(_) => false,
    }
}

/// The parts of a Parquet data set that is stored as a folder, in order.
fn dataset_parts(folder: &Path, format: Option<&str>) -> Result<Vec<PathBuf>> {
    let shown = folder.display();
    ensure!(
        !folder.join(MANIFEST).exists(),
        InvalidInput,
        "{shown} is a checkpoint: load it as one, in Python with Table.load"
    );
    ensure!(
        !folder.join("_temporary").exists(),
        Io,
        "{shown} holds _temporary, so the job that writes it has not finished"
    );

    let parts = visible_entries(folder)?;
    let is_parquet = |path: &Path| matches!(Format::of(path, format), Ok(Format::Parquet));
    let holds_only_parquet = !parts.is_empty() && parts.iter().all(|part| is_parquet(part));
    ensure!(
        is_parquet(folder) || holds_only_parquet,
        InvalidInput,
        "{shown} is a folder, but not a folder of Parquet parts: give a file, or a glob of files"
    );
    if let Some(subfolder) = parts.iter().find(|part| part.is_dir()) {
        return Err(error!(
            InvalidInput,
            "{shown} holds the folder {}, so it looks like a partitioned data set, whose rows are \
             out of order: sort them by id and write them without partitions",
            file_name(subfolder)
        ));
    }
    ensure!(!parts.is_empty(), Io, "{shown} holds no Parquet part");
    numbered::check_unmixed(&parts)?;
    numbered::check_dask(&parts)?;
    Ok(parts)
}

/// The entries of `folder` in order, without hidden files and markers such as `_SUCCESS`.
fn visible_entries(folder: &Path) -> Result<Vec<PathBuf>> {
    let mut paths = Vec::new();
    for entry in at(folder, folder.read_dir())? {
        let path = at(folder, entry)?.path();
        if !file_name(&path).starts_with(['.', '_']) {
            paths.push(path);
        }
    }
    sort_naturally(&mut paths);
    Ok(paths)
}
