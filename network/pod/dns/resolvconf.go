package dns

import (
	"fmt"
	"os"
	"strings"

	rt "k8s.io/cri-api/pkg/apis/runtime/v1"

	"keelson/internal/textfile"
)

// maxFileSize bounds the node's resolv.conf and hosts file.
const maxFileSize = 10 << 20

func readResolvConf(path string) (*rt.DNSConfig, error) {
	// Operators name the null device to have pods inherit nothing.
	if path == "" || path == os.DevNull {
		return &rt.DNSConfig{}, nil
	}
	data, err := textfile.Read(path, maxFileSize)
	if err != nil {
		return nil, fmt.Errorf("read resolvConf: %w", err)
	}
	config, err := parseResolvConf(string(data))
	if err != nil {
		return nil, fmt.Errorf("read resolvConf: %s: %w", path, err)
	}
	return config, nil
}

// parseResolvConf follows resolv.conf(5): name servers and options add up, and the last search line wins.
func parseResolvConf(text string) (*rt.DNSConfig, error) {
	config := &rt.DNSConfig{}
	number := 0
	for line := range strings.Lines(text) {
		number++
		if comment := strings.IndexAny(line, "#;"); comment >= 0 {
			line = line[:comment]
		}
		words := strings.Fields(line)
		if len(words) == 0 {
			continue
		}
		switch keyword, values := words[0], words[1:]; keyword {
		case "nameserver":
			if len(values) == 0 {
				return nil, fmt.Errorf("line %d: nameserver has no address", number)
			}
			config.Servers = append(config.Servers, values[0])
		case "search":
			config.Searches = nil
			for _, domain := range values {
				if domain = strings.TrimRight(domain, "."); domain != "" {
					config.Searches = append(config.Searches, domain)
				}
			}
		case "options":
			for _, option := range values {
				config.Options = withOption(config.Options, option)
			}
		}
	}
	return config, nil
}
