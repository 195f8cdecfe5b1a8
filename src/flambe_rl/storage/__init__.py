"""The file format: its declared schema, its one serializer, its migrations, and atomic writes."""
