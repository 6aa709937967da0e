"""What is stored in files, apart from record logs. Nothing here imports TVM."""
