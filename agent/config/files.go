package config

import (
	"encoding/json"
	"fmt"
	"io/fs"
	"maps"
	"os"
	"path/filepath"
	"slices"

	jsonpatch "gopkg.in/evanphx/json-patch.v4"
	kubeletv1beta1 "k8s.io/kubelet/config/v1beta1"
	strictjson "sigs.k8s.io/json"
	"sigs.k8s.io/yaml"

	"keelson/internal/textfile"
)

const (
	maxFileSize = 1 << 20
	kind        = "KubeletConfiguration"
)

// readFiles returns the main file merged with the drop-ins, and defaulted. Either name may be empty.
func (l *loader) readFiles(file, dropInDir string) (kubeletv1beta1.KubeletConfiguration, error) {
	var none kubeletv1beta1.KubeletConfiguration
	merged := []byte("{}")
	if file != "" {
		var err error
		if merged, err = l.readFile(file); err != nil {
			return none, err
		}
	}
	k, err := decodeWithDefaults(merged)
	if err != nil {
		return none, fmt.Errorf("%s: %w", file, err)
	}
	if dropInDir != "" {
		if k, err = l.applyDropIns(merged, k, dropInDir); err != nil {
			return none, err
		}
	}
	if file != "" {
		dir, err := filepath.Abs(filepath.Dir(file))
		if err != nil {
			return none, err
		}
		for _, path := range []*string{
			&k.StaticPodPath, &k.PodLogsDir, k.ResolverConfig,
			&k.TLSCertFile, &k.TLSPrivateKeyFile, &k.Authentication.X509.ClientCAFile,
		} {
			if *path != "" && !filepath.IsAbs(*path) {
				*path = filepath.Join(dir, *path)
			}
		}
	}
	return k, nil
}

// applyDropIns applies each drop-in to the main file as a JSON merge patch.
func (l *loader) applyDropIns(merged []byte, main kubeletv1beta1.KubeletConfiguration, dir string) (kubeletv1beta1.KubeletConfiguration, error) {
	// As in stock, the two defaults that depend on other fields are computed from the main file alone. So a drop-in
	// that sets one eviction threshold keeps the other four.
	mainDefaults, err := json.Marshal(struct {
		EvictionHard map[string]string `json:"evictionHard"`
		Report       string            `json:"nodeStatusReportFrequency"`
	}{main.EvictionHard, main.NodeStatusReportFrequency.Duration.String()})
	if err != nil {
		return main, err
	}
	if merged, err = jsonpatch.MergePatch(merged, mainDefaults); err != nil {
		return main, err
	}
	err = fs.WalkDir(os.DirFS(dir), ".", func(name string, entry fs.DirEntry, err error) error {
		path := filepath.Join(dir, name)
		switch {
		case err != nil:
			return fmt.Errorf("--config-dir %s: %w", dir, err)
		case entry.IsDir():
			return nil
		case filepath.Ext(name) != ".conf":
			l.warn("%s is ignored: a drop-in's name ends in .conf", path)
			return nil
		}
		patch, err := l.readFile(path)
		if err != nil {
			return err
		}
		if merged, err = jsonpatch.MergePatch(merged, patch); err != nil {
			return fmt.Errorf("%s: %w", path, err)
		}
		return nil
	})
	if err != nil {
		return main, err
	}
	return decodeWithDefaults(merged)
}

func decodeWithDefaults(document []byte) (kubeletv1beta1.KubeletConfiguration, error) {
	var k kubeletv1beta1.KubeletConfiguration
	err := strictjson.UnmarshalCaseSensitivePreserveInts(document, &k)
	fillDefaults(&k)
	return k, err
}

// readFile returns one KubeletConfiguration as JSON, with every field's type checked.
func (l *loader) readFile(path string) ([]byte, error) {
	text, err := textfile.Read(path, maxFileSize)
	if err != nil {
		return nil, fmt.Errorf("read the configuration: %w", err)
	}
	if err := textfile.CheckOneDocument(text); err != nil {
		return nil, fmt.Errorf("%s: %w", path, err)
	}
	document, repeated := yaml.YAMLToJSONStrict(text)
	if repeated != nil {
		if document, err = yaml.YAMLToJSON(text); err != nil {
			return nil, fmt.Errorf("%s: %w", path, err)
		}
		l.warn("%s: the last of a repeated key counts: %v", path, repeated)
	}
	var fields map[string]json.RawMessage
	if err := json.Unmarshal(document, &fields); err != nil {
		return nil, fmt.Errorf("%s: want a %s, which is a mapping of fields to values", path, kind)
	}
	for _, header := range [][2]string{{"kind", kind}, {"apiVersion", kubeletv1beta1.SchemeGroupVersion.String()}} {
		got, ok := fields[header[0]]
		if !ok {
			return nil, fmt.Errorf("%s: %s: missing, want %q", path, header[0], header[1])
		}
		if string(got) != `"`+header[1]+`"` {
			return nil, fmt.Errorf("%s: %s: got %s, want %q", path, header[0], got, header[1])
		}
	}
	// Decode one field at a time, because the error for a bad duration or quantity does not name the field.
	for _, name := range slices.Sorted(maps.Keys(fields)) {
		alone, err := json.Marshal(map[string]json.RawMessage{name: fields[name]})
		if err != nil {
			return nil, err
		}
		unknown, err := strictjson.UnmarshalStrict(alone, &kubeletv1beta1.KubeletConfiguration{})
		if err != nil {
			return nil, fmt.Errorf("%s: %s: %w", path, name, err)
		}
		for _, field := range unknown {
			l.warn("%s: %v is ignored", path, field)
		}
		l.recordOrigin(name, fields[name], path)
	}
	return document, nil
}

// recordOrigin records the file as the source of a field and of its subfields.
func (l *loader) recordOrigin(field string, value json.RawMessage, file string) {
	l.origins[field] = file
	var inner map[string]json.RawMessage
	if json.Unmarshal(value, &inner) == nil {
		for name, value := range inner {
			l.recordOrigin(field+"."+name, value, file)
		}
	}
}
