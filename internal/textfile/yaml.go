package textfile

import (
	"bytes"
	"errors"
	"io"

	"go.yaml.in/yaml/v2"
)

// CheckOneDocument fails if text has a second YAML document, which a parser would silently ignore.
func CheckOneDocument(text []byte) error {
	decoder := yaml.NewDecoder(bytes.NewReader(text))
	for first := true; ; first = false {
		var document any
		switch err := decoder.Decode(&document); {
		case errors.Is(err, io.EOF):
			return nil
		case err != nil:
			return err
		case document != nil && !first:
			return errors.New("it has more than one YAML document")
		}
	}
}
