package images

import (
	"errors"
	"fmt"
	"net/url"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"

	"k8s.io/apimachinery/pkg/util/cache"
	configv1 "k8s.io/kubelet/config/v1"
	"sigs.k8s.io/yaml"

	"keelson/internal/textfile"
)

const (
	configGroup = "kubelet.config.k8s.io"
	pluginGroup = "credentialprovider.kubelet.k8s.io"
)

func loadProviders(options Options, metrics *metrics) ([]*provider, error) {
	if options.ProviderConfig == "" {
		return nil, nil
	}
	if options.ProviderBinDir == "" {
		return nil, errors.New("--image-credential-provider-config needs --image-credential-provider-bin-dir")
	}
	binDir, err := filepath.Abs(options.ProviderBinDir)
	if err != nil {
		return nil, err
	}
	files, err := configFiles(options.ProviderConfig)
	if err != nil {
		return nil, err
	}
	var providers []*provider
	for _, file := range files {
		configs, err := readProviderConfig(file)
		if err != nil {
			return nil, err
		}
		for i, config := range configs {
			p := &provider{CredentialProvider: config, accounts: options.Accounts, metrics: metrics, cache: cache.NewExpiring()}
			err := checkProvider(config)
			if err == nil && slices.ContainsFunc(providers, func(other *provider) bool { return other.Name == p.Name }) {
				err = fmt.Errorf("name %q is used twice", p.Name)
			}
			if err == nil {
				p.program, err = exec.LookPath(filepath.Join(binDir, p.Name))
			}
			if err != nil {
				return nil, fmt.Errorf("%s: providers[%d]: %w", file, i, err)
			}
			providers = append(providers, p)
		}
	}
	if len(providers) == 0 {
		return nil, fmt.Errorf("%s: no providers are configured", options.ProviderConfig)
	}
	return providers, nil
}

// configFiles returns a file itself, or a directory's JSON and YAML files in name order.
func configFiles(path string) ([]string, error) {
	if info, err := os.Stat(path); err != nil || !info.IsDir() {
		return []string{path}, err
	}
	entries, err := os.ReadDir(path)
	var files []string
	for _, entry := range entries {
		if !entry.IsDir() && slices.Contains([]string{".json", ".yaml", ".yml"}, filepath.Ext(entry.Name())) {
			files = append(files, filepath.Join(path, entry.Name()))
		}
	}
	return files, err
}

func readProviderConfig(file string) ([]configv1.CredentialProvider, error) {
	data, err := textfile.Read(file, maxFileSize)
	if err != nil {
		return nil, err
	}
	var config configv1.CredentialProviderConfig
	if err := yaml.UnmarshalStrict(data, &config); err != nil {
		return nil, fmt.Errorf("%s: %w", file, err)
	}
	if config.Kind != "CredentialProviderConfig" || !knownVersion(config.APIVersion, configGroup) {
		return nil, fmt.Errorf("%s: want kind CredentialProviderConfig of %s/v1, not %q of %q", file, configGroup, config.Kind, config.APIVersion)
	}
	return config.Providers, nil
}

// knownVersion accepts the versions before v1 too, whose fields are a subset of its own.
func knownVersion(apiVersion, group string) bool {
	return slices.Contains([]string{group + "/v1", group + "/v1beta1", group + "/v1alpha1"}, apiVersion)
}

func checkProvider(c configv1.CredentialProvider) error {
	switch {
	case c.Name == "" || c.Name == "." || c.Name == ".." || strings.ContainsAny(c.Name, "/ "):
		return fmt.Errorf("name %q must be a file name without spaces", c.Name)
	case !knownVersion(c.APIVersion, pluginGroup):
		return fmt.Errorf("apiVersion is %q; want %s/v1", c.APIVersion, pluginGroup)
	case len(c.MatchImages) == 0:
		return errors.New("matchImages is required")
	case c.DefaultCacheDuration == nil || c.DefaultCacheDuration.Duration < 0:
		return errors.New("defaultCacheDuration is required, and must not be negative")
	}
	for _, pattern := range c.MatchImages {
		if _, err := url.Parse("https://" + pattern); err != nil {
			return fmt.Errorf("matchImages: %w", err)
		}
	}
	t := c.TokenAttributes
	if t == nil {
		return nil
	}
	keys := slices.Concat(t.RequiredServiceAccountAnnotationKeys, t.OptionalServiceAccountAnnotationKeys)
	slices.Sort(keys)
	switch listed := len(keys); {
	case c.APIVersion != pluginGroup+"/v1":
		return fmt.Errorf("tokenAttributes needs apiVersion %s/v1", pluginGroup)
	case t.ServiceAccountTokenAudience == "":
		return errors.New("tokenAttributes.serviceAccountTokenAudience is required")
	case t.RequireServiceAccount == nil:
		return errors.New("tokenAttributes.requireServiceAccount is required")
	case !*t.RequireServiceAccount && len(t.RequiredServiceAccountAnnotationKeys) > 0:
		return errors.New("tokenAttributes.requiredServiceAccountAnnotationKeys needs requireServiceAccount: true")
	case t.CacheType != configv1.TokenServiceAccountTokenCacheType && t.CacheType != configv1.ServiceAccountServiceAccountTokenCacheType:
		return fmt.Errorf("tokenAttributes.cacheType is %q; want Token or ServiceAccount", t.CacheType)
	case len(slices.Compact(keys)) < listed:
		return errors.New("tokenAttributes lists an annotation key twice")
	}
	return nil
}
