// Package data provides the error map that gocaves's own build would embed.
package data

import (
	"os"
	"path/filepath"
)

// Asset reads a data file from the gocaves module, whose directory is GOCAVES_DIR.
func Asset(name string) ([]byte, error) {
	return os.ReadFile(filepath.Join(os.Getenv("GOCAVES_DIR"), "mock", "data", name))
}
