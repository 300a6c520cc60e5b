package verbs

// Vendors, as ibv_query_device gives them: a PCI vendor id, an IEEE OUI, or a software
// device's own choice.
const (
	vendorMellanox    = 0x02c9
	vendorMellanoxPCI = 0x15b3
	vendorBroadcom    = 0x14e4
	vendorIntel       = 0x8086
	vendorAlibaba     = 0x1ded
	vendorHuawei      = 0x19e5
	vendorChelsio     = 0x1425
	vendorSoftRoCE    = 0xffffff
	vendorSoftIWARP   = 0x626d74
)
