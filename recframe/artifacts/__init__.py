"""The files of a run: directories, formats, migrations, links and atomic writes."""
