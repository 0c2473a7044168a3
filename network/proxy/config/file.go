package config

import (
	"cmp"
	"encoding/json"
	"fmt"
	"maps"
	"os"
	"slices"
	"strings"
	"time"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/kube-proxy/config/v1alpha1"
	strictjson "sigs.k8s.io/json"
	"sigs.k8s.io/yaml"

	"keelson/internal/textfile"
)

const (
	kind        = "KubeProxyConfiguration"
	maxFileSize = 1 << 20
)

// Load reads a KubeProxyConfiguration. An empty path gives the defaults.
func Load(path string) (*Config, error) { return LoadInMode(path, "") }

// LoadInMode is Load with a mode that overrides the file's, unless it is empty.
func LoadInMode(path, mode string) (*Config, error) {
	if path == "" {
		return validate(defaults(), mode)
	}
	text, err := textfile.Read(path, maxFileSize)
	if err != nil {
		return nil, fmt.Errorf("read the proxy configuration: %w", err)
	}
	source, unknown, err := decode(text)
	if err != nil {
		return nil, fmt.Errorf("%s: %w", path, err)
	}
	setDefaults(&source)
	c, err := validate(source, mode)
	if err != nil {
		return nil, fmt.Errorf("%s: %w", path, err)
	}
	c.File = path
	if err := textfile.CheckOneDocument(text); err != nil {
		c.Warnings = append(c.Warnings, fmt.Sprintf("%s: only its first document is read: %v", path, err))
	}
	for _, field := range unknown {
		c.Warnings = append(c.Warnings, fmt.Sprintf("%s: %v is ignored", path, field))
	}
	return c, nil
}

func decode(text []byte) (source v1alpha1.KubeProxyConfiguration, unknown []error, err error) {
	document, err := yaml.YAMLToJSON(text)
	if err != nil {
		return source, nil, err
	}
	var fields map[string]json.RawMessage
	if err := json.Unmarshal(document, &fields); err != nil {
		return source, nil, fmt.Errorf("want a %s, which is a mapping of fields to values", kind)
	}
	// Each field is decoded by itself, since the error for a bad duration does not name its field.
	for _, name := range slices.Sorted(maps.Keys(fields)) {
		single, err := json.Marshal(map[string]json.RawMessage{name: fields[name]})
		if err != nil {
			return source, nil, err
		}
		unknownFields, err := strictjson.UnmarshalStrict(single, &source)
		if err != nil {
			return source, nil, fmt.Errorf("%s: %w", name, err)
		}
		unknown = append(unknown, unknownFields...)
	}
	if source.Kind != kind {
		return source, nil, fmt.Errorf("kind: got %q, want %q", source.Kind, kind)
	}
	if want := v1alpha1.SchemeGroupVersion.String(); source.APIVersion != want {
		return source, nil, fmt.Errorf("apiVersion: got %q, want %q", source.APIVersion, want)
	}
	return source, unknown, nil
}

func defaults() v1alpha1.KubeProxyConfiguration {
	source := v1alpha1.KubeProxyConfiguration{TypeMeta: metav1.TypeMeta{Kind: kind, APIVersion: v1alpha1.SchemeGroupVersion.String()}}
	setDefaults(&source)
	return source
}

// setDefaults fills the fields that are zero, which is how kubeadm writes unset ones. A pointer to zero stays.
func setDefaults(c *v1alpha1.KubeProxyConfiguration) {
	fill(&c.Mode, "iptables")
	fill(&c.BindAddress, "0.0.0.0")
	if strings.Contains(c.BindAddress, ":") {
		fill(&c.HealthzBindAddress, "[::]:10256")
		fill(&c.MetricsBindAddress, "[::1]:10249")
	}
	fill(&c.HealthzBindAddress, "0.0.0.0:10256")
	fill(&c.MetricsBindAddress, "127.0.0.1:10249")
	fill(&c.DetectLocalMode, "ClusterCIDR")
	fill(&c.OOMScoreAdj, new(int32(-999)))
	fill(&c.ConfigSyncPeriod.Duration, 15*time.Minute)
	fill(&c.Logging.Format, "text")

	fill(&c.ClientConnection.ContentType, runtime.ContentTypeProtobuf)
	fill(&c.ClientConnection.QPS, 5)
	fill(&c.ClientConnection.Burst, 10)

	fill(&c.IPTables.MasqueradeBit, new(int32(14)))
	fill(&c.IPTables.LocalhostNodePorts, new(true))
	fill(&c.IPTables.SyncPeriod.Duration, 30*time.Second)
	fill(&c.IPTables.MinSyncPeriod.Duration, time.Second)
	fill(&c.NFTables.MasqueradeBit, new(int32(14)))
	fill(&c.NFTables.SyncPeriod.Duration, 30*time.Second)
	fill(&c.NFTables.MinSyncPeriod.Duration, time.Second)
	fill(&c.IPVS.SyncPeriod.Duration, 30*time.Second)

	fill(&c.Conntrack.MaxPerCore, new(int32(32768)))
	fill(&c.Conntrack.Min, new(int32(131072)))
	fill(&c.Conntrack.TCPEstablishedTimeout, &metav1.Duration{Duration: 24 * time.Hour})
	fill(&c.Conntrack.TCPCloseWaitTimeout, &metav1.Duration{Duration: time.Hour})
}

func fill[T comparable](field *T, value T) { *field = cmp.Or(*field, value) }

// Write saves the configuration as a KubeProxyConfiguration.
func (c *Config) Write(path string) error {
	text, err := yaml.Marshal(c.source)
	if err != nil {
		return err
	}
	return os.WriteFile(path, text, 0o644)
}
