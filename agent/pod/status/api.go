package status

import "keelson/agent/pod/publisher"

// API is the former name of publisher.API.
type API = publisher.API
