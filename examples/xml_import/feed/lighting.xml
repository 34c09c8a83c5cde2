<?xml version="1.0" encoding="UTF-8"?>
<!-- Cut short on purpose, as by a failed upload. -->
<products>
  <product sku="L-300"><name>Desk lamp</name><price>32.00</price></product>
  <product sku="L-301"><name>Floor la
